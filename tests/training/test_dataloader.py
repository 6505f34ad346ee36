import pytest

from grounding.training.dataloader import ResumableBatchSampler, SampleKey

SAMPLE_COUNT, BATCH_SIZE, EPOCH_STEPS = 14, 4, 3


def list_batches(start_step=0, seed=0, rank=0, world_size=1):
    steps = range(start_step, 2 * EPOCH_STEPS)
    return list(ResumableBatchSampler(SAMPLE_COUNT, BATCH_SIZE, seed, steps, rank, world_size))


def test_batch_sampler_shuffles_every_sample_into_each_epoch():
    batches = list_batches()
    assert [len(batch) for batch in batches] == [5, 5, 4] * 2
    keys = [key for batch in batches for key in batch]
    assert sorted(keys) == [SampleKey(epoch, index) for epoch in (0, 1) for index in range(SAMPLE_COUNT)]
    indices = [key.sample_index for key in keys]
    assert indices[:SAMPLE_COUNT] != indices[SAMPLE_COUNT:]
    assert list_batches(seed=1) != batches


@pytest.mark.parametrize("start_step", [1, 3, 5, 6])
def test_batch_sampler_resumes_with_same_batches(start_step):
    assert list_batches(start_step) == list_batches()[start_step:]


def test_batch_sampler_partitions_each_batch_across_ranks():
    shards = [list_batches(rank=rank, world_size=2) for rank in (0, 1)]
    assert [sorted(first + second) for first, second in zip(*shards, strict=True)] == [
        sorted(batch) for batch in list_batches()
    ]
