"""The built-in CSI plugin: volumes as image files on loop devices."""
