kind: ica
