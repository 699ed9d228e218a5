"""Files to labelled images: decoding, labels, splits and public data sets."""
