/* Any lines as a provenance record, with the right checksum after them. */
#include <inttypes.h>
#include <xxhash.h>

#include "layers/records/provenance.h"
#include "tests/fuzz/fuzz.h"

#define HEX "e318c1347be2566f60023fd4dfe6ef9ae59681fc67f2910a607552a6fbeb99db"

static void make_seeds(void)
{
	fuzz_seed_text("layerfs-provenance 1\ncreated 1700000000000000\nparent " HEX
		       "\nancestor 0123456789abcdef\n");
	fuzz_seed_text("layerfs-provenance 1\ntag vm\ntagged 1\nlabel b=%20%ff\nlabel a=\nnew x\n");
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(provenance_free) struct provenance record = { 0 }, again = { 0 };
	CLEANUP(freep) char *lines = fuzz_string(data, len), *first = NULL, *second = NULL;
	CLEANUP(freep)
	char *text = string_format("%scheck %016" PRIx64 "\n", lines,
				   (uint64_t)XXH3_64bits(lines, strlen(lines)));
	struct layerfs_error err;

	if (fuzz_refused(provenance_parse(text, strlen(text), &record, &err), &err))
		return false;
	first = provenance_format(&record);
	require(strlen(first) <= MAX_PROVENANCE_BYTES);
	require(provenance_parse(first, strlen(first), &again, NULL) == 0);
	second = provenance_format(&again);
	require(strcmp(first, second) == 0);
	return true;
}

FUZZ_TARGET(provenance)
