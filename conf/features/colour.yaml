kind: colour
