"""Reading and writing text: files, times, quantities, addresses, tables and pieces of messages."""
