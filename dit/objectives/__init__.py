"""An objective supplies the training loss and the samplers that go with it."""
