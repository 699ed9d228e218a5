"""The saliency latent SVM."""
