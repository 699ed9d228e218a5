kind: backbone
