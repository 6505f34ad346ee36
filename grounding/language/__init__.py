"""The caption parser: from a caption to a graph of phrases and relations."""
