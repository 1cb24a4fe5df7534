/* The parsers of OCI indexes and of lists of parts, and reading ranges across the seams. */
#include "tests/fixtures/fixture.h"

#include "layers/remote/backends/parts.h"

#define DIGEST "sha256:00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define TEXT(text) text, strlen(text)
#define PART(digest, size) "{\"digest\":\"" digest "\",\"size\":" size "}"
#define LIST(parts) "{\"parts\":[" parts "]}"

static void bad_list_of_parts_is_refused(void **state)
{
	static const char *const cases[] = {
		"",
		LIST(""),
		LIST(PART(DIGEST, "0")),
		LIST(PART(DIGEST, "-1")),
		LIST(PART(DIGEST, "1.5")),
		LIST(PART("sha256:../x", "1")),
		LIST(PART("parts+" DIGEST, "1")),
		LIST(PART(DIGEST, "9223372036854775807") "," PART(DIGEST, "1")),
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(part_list_free) struct part_list list = { 0 };
		struct layerfs_error err;

		assert_refused(part_list_parse(TEXT(cases[i]), &list, &err), -EBADMSG, &err,
			       "malformed");
	}
}

static void index_entry_cannot_lead_out_of_the_blobs(void **state)
{
	CLEANUP(array_freep) index_entry_list entries = { 0 };
	struct layerfs_error err;

	assert_refused(index_parse(TEXT("{\"manifests\":[{\"mediaType\":\"" OCI_INDEX_TYPE
					"\",\"digest\":\"sha256:../x\"}]}"),
				   NULL, &entries, &err),
		       -EBADMSG, &err, "malformed");
}

/* Each blob holds the text after the colon of its digest. */
static const char letters_list[] =
	LIST(PART("t:abc", "3") "," PART("t:d", "1") "," PART("t:efgh", "4"));
static const char letters[] = "abcdefgh";

static int get_list(struct remote *remote, const struct remote_object *object, size_t limit,
		    byte_list *bytes, struct backoff *backoff, struct layerfs_error *err)
{
	*bytes = (byte_list){ strdup(letters_list), .count = strlen(letters_list) };
	return 0;
}

static int read_letters(struct remote *remote, const struct remote_object *object,
			struct range_read *read, struct backoff *backoff, struct layerfs_error *err)
{
	const char *text = object->digest.text + strlen("t:");
	int ret = range_read_check_size(read, strlen(text), err);

	for (const struct section *at = read->ranges; ret == 0 && at < read->ranges + read->count;
	     at++)
		ret = read->take(read->context, at->offset, (const uint8_t *)text + at->offset,
				 at->size, err);
	return ret;
}

static int copy_out(void *buf, uint64_t offset, const uint8_t *bytes, size_t len,
		    struct layerfs_error *err)
{
	memcpy((char *)buf + offset, bytes, len);
	return 0;
}

static void every_set_of_ranges_gets_exactly_its_bytes(void **state)
{
	const struct remote_ops ops = { .get = get_list, .read_blob = read_letters };
	struct remote *remote = calloc(1, sizeof(*remote));
	const struct remote_object layer = { .digest = { "parts+" DIGEST } };

	remote->ops = &ops;
	for (unsigned wanted = 1; wanted < 1U << strlen(letters); wanted++) {
		char got[sizeof(letters)] = "........", expected[sizeof(letters)] = "........";
		struct section ranges[sizeof(letters)];
		struct range_read read = { ranges, 0, UNKNOWN_SIZE, copy_out, .context = got };
		struct layerfs_error err;

		for (unsigned at = 0; letters[at]; at++) {
			if (!(wanted >> at & 1))
				continue;
			if (at == 0 || expected[at - 1] == '.')
				ranges[read.count++] = (struct section){ at, 0 };
			ranges[read.count - 1].size++;
			expected[at] = letters[at];
		}
		assert_ok(parts_read(remote, &layer, &read, NULL, &err), &err);
		assert_string_equal(got, expected);
		assert_int_equal(read.file_size, strlen(letters));
	}
	remote_close(remote);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(bad_list_of_parts_is_refused),
		cmocka_unit_test(index_entry_cannot_lead_out_of_the_blobs),
		cmocka_unit_test(every_set_of_ranges_gets_exactly_its_bytes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
