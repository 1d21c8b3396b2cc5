"""What travels on the wire or stands in a configuration file. No behaviour lives here."""
