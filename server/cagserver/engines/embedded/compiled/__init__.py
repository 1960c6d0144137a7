"""The whole step as one native call, generated for the model and the processor at start-up."""
