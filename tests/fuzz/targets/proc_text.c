/* Any bytes as /proc's maps and smaps, whose paths another user may have chosen. */
#include "support/vmas.h"
#include "tests/fuzz/fuzz.h"

#define START 0x7f0000001000
#define END 0x7f0000100000

static void make_seeds(void)
{
	fuzz_seed_text(
		"7f0000000000-7f0000004000 rw-p 00001000 00:2f 12    /mnt/a\\012b (deleted)\n"
		"Rss:    16 kB\nPss:    8 kB\nAnonymous:    4 kB\nSwap:    0 kB\n"
		"7f0000004000-7f0000200000 ---s 00000000 00:00 0 \n");
}

static int check_vma(void *count, const struct vma *vma, struct layerfs_error *err)
{
	require(vma->start >= START && vma->end <= END);
	require(vma->path);
	++*(size_t *)count;
	return 0;
}

static bool run(const uint8_t *data, size_t len)
{
	struct layerfs_error err;
	size_t count = 0;
	int ret = process_parse_vmas(fuzz_file(data, len), START, END, check_vma, &count, &err);

	return !fuzz_refused(ret, &err) && count > 0;
}

FUZZ_TARGET(proc_text)
