"""From folders of documents to a corpus, its index and its sources."""
