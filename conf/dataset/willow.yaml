name: willow
