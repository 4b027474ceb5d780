"""The conventions by which CF, FITS, GeoTIFF and OME describe an image, whichever file holds them."""
