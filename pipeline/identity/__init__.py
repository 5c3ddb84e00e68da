"""What a thing is, by its content: files, pretrained networks and our own code. A path or a size never says that."""
