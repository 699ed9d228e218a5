name: voc2007
