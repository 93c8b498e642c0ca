"""From a dataset's samples to batches, under the stock DataLoader and under `make_loader`.

Both turn indices into a `Request` for each sample, and call `batching.make_batch`. Under the stock
DataLoader, `PlannedDataset.__getitems__` does that. In a `Loader`, `BatchOrder` lists each step's
indices, `BatchFetcher` does it in a `WorkerPool`, `DevicePrefetcher` moves the batch to the device,
and `LoaderIterator` records the progress.
"""
