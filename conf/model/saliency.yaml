kind: saliency
