kind: fisher
