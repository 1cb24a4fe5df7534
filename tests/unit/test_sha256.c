#include "tests/fixtures/fixture.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "support/text.h"
#include "verify/lanes.h"
#include "verify/terrapin.h"

#define MOST 300 /* more than the library's queue holds */

/* Overlapping messages, so that each has its own bytes and its own alignment. */
struct messages {
	uint8_t *bytes;
	const uint8_t *starts[MOST];
	uint8_t digests[MOST][SHA256_BYTES];
};

static struct messages *messages_new(size_t len, uint64_t seed)
{
	struct messages *messages = calloc(1, sizeof(*messages));

	messages->bytes = malloc(len + MOST);
	seeded_fill(&seed, messages->bytes, len + MOST);
	for (size_t i = 0; i < MOST; i++)
		messages->starts[i] = messages->bytes + i;
	return messages;
}

static void messages_free(struct messages *messages)
{
	free(messages->bytes);
	free(messages);
}

/* Also wipes the digests, so that the next round cannot pass on what this one left. */
static bool digests_equal_openssl(struct messages *messages, size_t count, size_t len)
{
	bool equal = true;

	for (size_t i = 0; i < count; i++) {
		uint8_t expected[SHA256_BYTES];

		sha256(messages->starts[i], len, expected);
		equal &= memcmp(expected, messages->digests[i], SHA256_BYTES) == 0;
	}
	memset(messages->digests, 0, sizeof(messages->digests));
	return equal;
}

static void the_standard_vector_matches(void **state)
{
	uint8_t digest[SHA256_BYTES];
	char hex[2 * SHA256_BYTES + 1];

	sha256("abc", 3, digest);
	hex_encode(hex, digest, sizeof(digest));
	assert_string_equal(hex,
			    "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

static void a_batch_equals_its_messages_one_by_one(void **state)
{
	static const size_t lengths[] = {
		0, 1, 55, 56, 63, 64, 119, 120, 4096, 65534, 65535, 65536
	};
	static const size_t counts[] = { 0, 1, 6, 7, 15, 16, 17, 22, 23, 33, MOST };

	sha256_prepare();
	for (size_t l = 0; l < ARRAY_SIZE(lengths); l++) {
		struct messages *messages = messages_new(lengths[l], l);

		for (size_t c = 0; c < ARRAY_SIZE(counts); c++) {
			sha256_batch(messages->starts, counts[c], lengths[l], messages->digests);
			if (!digests_equal_openssl(messages, counts[c], lengths[l]))
				fail_msg("%zu messages of %zu bytes", counts[c], lengths[l]);
		}
		messages_free(messages);
	}
}

static void assert_lanes_equal_openssl(size_t len, size_t step)
{
	struct messages *messages = messages_new(len, 1);

	for (size_t count = 1; count <= SHA256_LANES + 1; count += step) {
		assert_true(lanes_hash(messages->starts, count, len, messages->digests));
		assert_true(digests_equal_openssl(messages, count, len));
	}
	messages_free(messages);
}

/* A batch that fell back to OpenSSL would pass the tests above, so these name the lanes. */
static void the_lanes_equal_openssl(void **state)
{
	if (!lanes_find())
		skip_optional("no lanes are in use");
	assert_lanes_equal_openssl(PAGE_BYTES, 1);
}

static void the_lanes_equal_openssl_on_whole_blocks(void **state)
{
	const size_t len = TERRAPIN_BLOCK_BYTES + 13;

	if (!lanes_find())
		skip_optional("no lanes are in use");
	assert_lanes_equal_openssl(len, 5);
	assert_lanes_equal_openssl(len, SHA256_LANES);
}

static void *hash_rounds(void *messages_pointer)
{
	struct messages *messages = messages_pointer;

	for (int round = 0; round < 20; round++) {
		sha256_batch(messages->starts, MOST, PAGE_BYTES, messages->digests);
		if (!digests_equal_openssl(messages, MOST, PAGE_BYTES))
			return NULL;
	}
	return messages;
}

static void threads_do_not_disturb_each_other(void **state)
{
	pthread_t threads[4];

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		assert_int_equal(
			pthread_create(&threads[i], NULL, hash_rounds, messages_new(PAGE_BYTES, i)),
			0);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		void *messages;

		pthread_join(threads[i], &messages);
		assert_non_null(messages);
		messages_free(messages);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_standard_vector_matches),
		cmocka_unit_test(threads_do_not_disturb_each_other),
		cmocka_unit_test(a_batch_equals_its_messages_one_by_one),
		cmocka_unit_test(the_lanes_equal_openssl),
		cmocka_unit_test(the_lanes_equal_openssl_on_whole_blocks),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
