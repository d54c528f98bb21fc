"""Changes defined guests, undoes that, and places an adopted guest again when it starts or arrives."""
