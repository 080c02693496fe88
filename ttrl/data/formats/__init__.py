"""How files, folders and data sets of each layout become rows, and rows questions. Skip it to follow the method."""
