"""Each collective as steps that fold, copy, send and receive pieces."""
