UPDATE types.extensions SET book = book;
