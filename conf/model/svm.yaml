kind: svm
