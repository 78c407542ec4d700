"""The front end for OpenAI's Responses API, which the Open Responses specification describes."""
