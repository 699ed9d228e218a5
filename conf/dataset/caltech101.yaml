name: caltech101
train_per_class: 30
