name: ar
