"""Jobspecs, from HCL or JSON to the API's JSON."""
