"""Ways to show a `Plan`: a table, a C header and a page. They see nothing but its data."""
