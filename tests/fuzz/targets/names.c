/* Short inputs: tags, IDs, compressions, mount options and the first bytes of an import. */
#include <layerfs/verify.h>

#include "fs/daemon/options.h"
#include "layers/read/format.h"
#include "layers/store/tag.h"
#include "layers/write/sniff.h"
#include "tests/fuzz/fuzz.h"

#define HEX "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"

static void make_seeds(void)
{
	fuzz_seed_text(ID_PREFIX HEX "\n");
	fuzz_seed_text(" " HEX);
	fuzz_seed_text("warm-1.2_b");
	fuzz_seed_text("zstd:-5");
	fuzz_seed_text(
		"ro,allow_other,only=base,threads=4,max_read=131072,nosuid,x-systemd.automount");
}

static bool is_tag_file(const uint8_t *data, size_t len)
{
	struct layerfs_error err;
	struct layerfs_id id;
	char again[128];

	if (fuzz_refused(tag_parse((const char *)data, len, &id, &err), &err))
		return false;
	require(snprintf(again, sizeof(again), ID_PREFIX "%s\n", id_hex(&id).text) == (int)len);
	require(memcmp(again, data, len) == 0);
	return true;
}

static bool is_tag(const char *text)
{
	struct layerfs_error err;
	struct layerfs_id id;

	if (fuzz_refused(layerfs_tag_check(text, &err), &err))
		return false;
	require(text[0] && text[0] != '.' && !strchr(text, '/') && strlen(text) <= NAME_MAX);
	require(layerfs_id_parse(text, &id, NULL) < 0);
	return true;
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(freep) char *text = fuzz_string(data, len);
	struct layerfs_compression compression;
	static struct mount_options options;
	struct layerfs_error err;
	struct layerfs_id id;
	bool taken = is_tag_file(data, len);

	mount_options_init(&options);
	taken |= is_tag(text);
	taken |= !fuzz_refused(layerfs_id_parse(text, &id, &err), &err);
	taken |= !fuzz_refused(layerfs_compression_parse(text, &compression, &err), &err);
	taken |= !fuzz_refused(mount_options_parse(&options, text, &err), &err);
	fuzz_refused(sniff_check_memory(data, MIN(len, SNIFF_BYTES), text, &err), &err);
	return taken;
}

FUZZ_TARGET(names)
