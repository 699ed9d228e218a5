kind: layout
