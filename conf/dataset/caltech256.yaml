name: caltech256
train_per_class: 30
test_per_class: 25
