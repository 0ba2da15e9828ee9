"""File format parsers, which convert bytes or text to rows of cells without assigning column roles."""
