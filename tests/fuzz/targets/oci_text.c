/* Any bytes as an OCI index, a list of parts or the manifest of a signature. */
#include "layers/remote/backends/artifact.h"
#include "tests/fuzz/fuzz.h"

#define DIGEST DIGEST_PREFIX "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static void make_seeds(void)
{
	fuzz_seed_text("{\"manifests\":[{\"mediaType\":\"" OCI_INDEX_TYPE "\",\"digest\":\"" DIGEST
		       "\",\"platform\":{\"architecture\":\"arm64\"},"
		       "\"annotations\":{\"org.opencontainers.image.ref.name\":\"a:v1\"}}]}");
	fuzz_seed_text("{\"parts\":[{\"digest\":\"" DIGEST "\",\"size\":9},"
		       "{\"digest\":\"a:b\",\"size\":1}]}");
	fuzz_seed_text("{\"annotations\":{\"vnd.layerfs.signature\":\"ed25519 a b\\n\"}}");
}

static bool as_index(const char *text, size_t len)
{
	CLEANUP(array_freep) index_entry_list entries = { 0 };

	if (index_parse(text, len, len % 2 ? "v1" : NULL, &entries, NULL) < 0)
		return false;
	for (size_t i = 0; i < entries.count; i++)
		require(!strpbrk(entries.items[i].digest.text, "/?#% \r\n"));
	return true;
}

static bool as_part_list(const char *text, size_t len)
{
	CLEANUP(part_list_free) struct part_list list = { 0 };
	struct layerfs_error err;
	uint64_t end = 0;

	if (fuzz_refused(part_list_parse(text, len, &list, &err), &err))
		return false;
	for (size_t i = 0; i < list.parts.count; i++) {
		const struct section span = list.parts.items[i].span;

		require(span.offset == end && span.offset + span.size > end);
		end += span.size;
	}
	require(end > 0 && end == list.layer_bytes);
	return true;
}

static bool run(const uint8_t *data, size_t len)
{
	const char *text = (const char *)data;
	CLEANUP(freep) char *record = signature_manifest_parse(text, len);

	return as_index(text, len) + as_part_list(text, len) + (record != NULL);
}

FUZZ_TARGET(oci_text)
