kind: sift
