"""`mams export`: a trained model without its run, fit for the Hugging Face hub."""
