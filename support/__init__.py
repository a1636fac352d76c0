"""What a reader can skip: the vocabulary, the command line's manners, run folders and the toy planet."""
