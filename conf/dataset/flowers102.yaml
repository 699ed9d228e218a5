name: flowers102
train_per_class: 30 # null: the official split
