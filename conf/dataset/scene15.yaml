name: scene15
train_per_class: 100
