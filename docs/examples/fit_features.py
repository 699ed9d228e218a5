"""Multiple-instance learning on your own features: bags of different sizes, with one label each."""

import numpy as np

import salnet

# 300 bags of 20 to 60 instances with 32 features. One instance of each carries the label.
generator = np.random.default_rng(0)
bags = [generator.normal(size=(size, 32)) for size in generator.integers(20, 60, 300)]
labels, witnesses = generator.integers(3, size=300), generator.integers(20, size=300)
for bag, label, witness in zip(bags, labels, witnesses, strict=True):
    bag[witness, label] += 6

head = salnet.fit_head(bags[:200], labels[:200])  # selects C and lam

accuracy = np.mean(head(bags[200:]).argmax(1).numpy() == labels[200:])
peaks = head.saliency(bags[200:]).argmax(2).numpy()[np.arange(100), labels[200:]]
print(f"accuracy {accuracy:.2f}; witnesses located {np.mean(peaks == witnesses[200:]):.2f}")
