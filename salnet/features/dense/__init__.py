"""Dense local descriptors and the spatial pyramid, which SIFT words and Fisher vectors share."""
