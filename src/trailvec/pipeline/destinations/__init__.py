"""Export destinations. Only files and tables that trailvec created for the same model are replaced."""
