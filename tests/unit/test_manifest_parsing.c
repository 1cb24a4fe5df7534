/* Manifests that are malformed, though they carry their correct ID, and bad tags. */
#include "tests/fixtures/fixture.h"

#include "layers/store/manifest.h"
#include "layers/store/tag.h"
#include "tests/fixtures/forge.h"
#include "verify/terrapin.h"

#define FIRST "layerfs-snapshot 1\n"
#define HALF "00112233445566778899aabbccddeeff"
#define LAYER "layer " HALF HALF "\n"

static struct layerfs_error err;

static int parse(const void *text, size_t len)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	struct layerfs_id id;

	terrapin_id_of(text, len, &id);
	return manifest_parse(text, len, &id, &manifest, &err);
}

static void bad_manifest_is_refused_with_its_cause(void **state)
{
	static const struct {
		const char *text, *words;
	} cases[] = {
		{ "", "does not begin like a manifest" },
		{ "layerfs-snapshot 0\n", "does not begin like a manifest" },
		{ "layerfs-snapshot 01\n", "does not begin like a manifest" },
		{ "layerfs-snapshot 1\r\n", "does not begin like a manifest" },
		{ "layerfs-snapshot 1", "not lines of text" },
		{ FIRST "file 1 a", "not lines of text" },
		{ FIRST "\n", "a line is of no known kind" },
		{ FIRST "symlink a\n", "a line is of no known kind" },
		{ FIRST "file a\n", "length is malformed" },
		{ FIRST "file 1\n", "length is malformed" },
		{ FIRST "file 01 a\n", "length is malformed" },
		{ FIRST "file -1 a\n", "length is malformed" },
		{ FIRST "file 18446744073709551616 a\n", "length is malformed" },
		{ FIRST "file 17592186044417 a\n", "longer than the limit of 16.0 TiB" },
		{ FIRST "file 1  a\n", "not escaped in the canonical way" },
		{ FIRST "file 1 a\x1b\n", "not escaped in the canonical way" },
		{ FIRST "file 1 %61\n", "not escaped in the canonical way" },
		{ FIRST "file 1 %0A\n", "not escaped in the canonical way" },
		{ FIRST "file 1 a%00b\n", "not escaped in the canonical way" },
		{ FIRST "file 1 ..%2fa\n", "not escaped in the canonical way" },
		{ FIRST "file 1 a%\n", "not escaped in the canonical way" },
		{ FIRST "file 1 a%2\n", "not escaped in the canonical way" },
		{ FIRST "file 1 \n", "must be a relative path" },
		{ FIRST "file 1 /a\n", "must be a relative path" },
		{ FIRST "directory ..\nfile 1 ../a\n", "must be a relative path" },
		{ FIRST "directory a\nfile 1 a/.\n", "must be a relative path" },
		{ FIRST "directory a\nfile 1 a//b\n", "must be a relative path" },
		{ FIRST "directory a/\n", "must be a relative path" },
		{ FIRST "file 1 MANIFEST\n", "'MANIFEST' is reserved" },
		{ FIRST "directory LAYERS\n", "'LAYERS' is reserved" },
		{ FIRST "file 1 MAPS/memory\n", "'MAPS' is reserved" },
		{ FIRST "file 1 b\nfile 1 a\n", "'a' is out of order or listed twice" },
		{ FIRST "directory a\nfile 1 a\n", "'a' is out of order or listed twice" },
		{ FIRST "directory a\nfile 1 a!\nfile 1 a/b\n", "'a/b' is out of order" },
		{ FIRST "file 1 a/b\n", "'a/b' is in no listed directory" },
		{ FIRST "file 1 a\nfile 1 a/b\n", "'a/b' is in no listed directory" },
		{ FIRST LAYER, "a layer belongs to no file" },
		{ FIRST "directory a\n" LAYER, "a layer belongs to no file" },
		{ FIRST "file 1 a\nlayer " HALF "\n", "a layer's ID is malformed" },
		{ FIRST "file 1 a\nlayer " HALF HALF "0\n", "a layer's ID is malformed" },
		{ FIRST "file 1 a\nlayer " HALF "00112233445566778899AABBCCDDEEFF\n",
		  "a layer's ID is malformed" },
	};
	static const char with_nul[] = FIRST "file 1 a\0\n";

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(parse(cases[i].text, strlen(cases[i].text)), -EBADMSG, &err,
			       cases[i].words);
	assert_refused(parse(with_nul, sizeof(with_nul) - 1), -EBADMSG, &err, "not lines of text");
}

static void manifest_under_another_id_is_refused(void **state)
{
	struct manifest *manifest;

	assert_refused(
		manifest_parse(FIRST, strlen(FIRST), &(struct layerfs_id){ 0 }, &manifest, &err),
		-EBADMSG, &err, "does not match its ID");
}

static void newer_manifest_is_refused_by_name(void **state)
{
	static const char text[] = "layerfs-snapshot 2\nanything at all";

	assert_refused(parse(text, strlen(text)), -EPROTONOSUPPORT, &err,
		       "it has format 2, and this layerfs reads format 1");
}

static void append(byte_list *text, const char *more)
{
	bytes_append(text, more, strlen(more));
}

static void with_layers(byte_list *text, size_t count)
{
	append(text, "file 1 a\n");
	while (count-- > 0)
		append(text, LAYER);
}

static void with_entries(byte_list *text, size_t count)
{
	char line[40];

	for (size_t i = 0; i < count; i++)
		bytes_append(text, line, snprintf(line, sizeof(line), "file 0 %08zu\n", i));
}

/* A directory whose path has @len bytes in parts of @part, after all those above it. */
static void with_path(byte_list *text, size_t len, size_t part)
{
	char path[2 * MAX_PATH_BYTES] = "";

	for (size_t i = 0; i < len; i++) {
		path[i] = i % (part + 1) == part ? '/' : 'a';
		if (i + 1 == len || i % (part + 1) == part - 1) {
			append(text, "directory ");
			append(text, path);
			append(text, "\n");
		}
	}
}

static void with_name_bytes(byte_list *text, size_t count)
{
	with_path(text, count, count);
}

static void with_path_bytes(byte_list *text, size_t count)
{
	with_path(text, count, 200);
}

static void with_depth(byte_list *text, size_t count)
{
	with_path(text, 2 * count - 1, 1);
}

static void each_limit_is_reached_and_not_passed(void **state)
{
	static const struct {
		void (*write)(byte_list *text, size_t count);
		size_t limit;
		const char *words;
	} cases[] = {
		{ with_layers, 65536, "more layers than the limit of 65536" },
		{ with_entries, 65536, "more files and directories than the limit of 65536" },
		{ with_name_bytes, 255, "a part longer than the limit of 255 bytes" },
		{ with_path_bytes, 1024, "longer than the limit of 1024 bytes" },
		{ with_depth, 32, "deeper than the limit of 32 levels" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(array_freep) byte_list at = { 0 }, past = { 0 };

		append(&at, FIRST);
		append(&past, FIRST);
		cases[i].write(&at, cases[i].limit);
		cases[i].write(&past, cases[i].limit + 1);
		assert_ok(parse(at.items, at.count), &err);
		assert_refused(parse(past.items, past.count), -EBADMSG, &err, cases[i].words);
	}
}

static void bad_tag_is_refused_with_its_rule(void **state)
{
	static const struct {
		const char *name, *words;
	} cases[] = {
		{ "", "cannot be empty" },
		{ "a/b", "may hold only letters, digits" },
		{ "a\n", "tag 'a\\x0a' may hold only" },
		{ "caf\xc3\xa9", "may hold only" },
		{ "..", "cannot start with '.'" },
		{ "-f", "cannot start with '-'" },
		{ HALF HALF, "cannot be 64 hex digits" },
		{ HALF "00112233445566778899AABBCCDDEEFF", "cannot be 64 hex digits" },
		{ HALF HALF HALF HALF HALF HALF HALF HALF, "longer than the limit of 255 bytes" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(layerfs_tag_check(cases[i].name, &err), -EINVAL, &err,
			       cases[i].words);
	assert_ok(layerfs_tag_check("_" HALF HALF "-v1.0", &err), &err);
}

static void tag_file_has_one_spelling(void **state)
{
	static const char good[] = ID_PREFIX HALF HALF "\n";
	static const char *const bad[] = {
		"",
		HALF HALF "\n",
		ID_PREFIX HALF HALF,
		ID_PREFIX HALF HALF " ",
		ID_PREFIX HALF HALF "\n\n",
		"terrapin-sha512:" HALF HALF "\n",
		ID_PREFIX HALF "00112233445566778899AABBCCDDEEFF\n",
	};
	struct layerfs_id id;

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_refused(tag_parse(bad[i], strlen(bad[i]), &id, &err), -EBADMSG, &err,
			       "does not hold an ID");
	assert_ok(tag_parse(good, strlen(good), &id, &err), &err);
	assert_string_equal(id_hex(&id).text, HALF HALF);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(bad_manifest_is_refused_with_its_cause),
		cmocka_unit_test(manifest_under_another_id_is_refused),
		cmocka_unit_test(newer_manifest_is_refused_by_name),
		cmocka_unit_test(each_limit_is_reached_and_not_passed),
		cmocka_unit_test(bad_tag_is_refused_with_its_rule),
		cmocka_unit_test(tag_file_has_one_spelling),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
