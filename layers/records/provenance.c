#include "layers/records/provenance.h"

#include <inttypes.h>
#include <time.h>
#include <xxhash.h>

#include "support/options.h"
#include "verify/sha256.h"

#define FIRST_LINE "layerfs-provenance 1\n"
#define CHECK_FORMAT "check %016" PRIx64 "\n"
#define CHECK_BYTES (sizeof("check 0123456789abcdef\n") - 1)
#define TAG_SUFFIX ".tag-"
#define LAST_US ((uint64_t)253402300799 * 1000000) /* RFC 3339 ends with the year 9999 */

void provenance_free(struct provenance *record)
{
	labels_free(&record->labels);
	*record = (struct provenance){ 0 };
}

uint64_t provenance_now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/* A tag may be too long for a file's name, and a tenant may choose it: hence SHA-256. */
struct provenance_name provenance_name(const struct layerfs_id *id, const char *tag)
{
	struct provenance_name name;
	struct layerfs_id hash = { 0 };

	if (tag)
		sha256(tag, strlen(tag), hash.bytes);
	snprintf(name.text, sizeof(name.text), "%s%s%.32s", id_hex(id).text, tag ? TAG_SUFFIX : "",
		 tag ? id_hex(&hash).text : "");
	return name;
}

static bool needs_escape(uint8_t byte)
{
	return byte <= ' ' || byte > '~' || byte == '%';
}

static bool parse_time(const char *text, uint64_t *us)
{
	return decimal_parse(text, strlen(text), us) && *us <= LAST_US;
}

static bool parse_label(char *text, label_set *labels)
{
	size_t len = 0;

	for (const char *next = text; *next; next++) {
		uint8_t byte = (uint8_t)*next;
		const bool escaped = byte == '%' && hex_decode(&byte, next + 1, 1);

		if (byte == 0 || escaped != needs_escape(byte))
			return false;
		text[len++] = (char)byte;
		next += escaped ? 2 : 0;
	}
	text[len] = '\0';
	return labels_put(labels, text, NULL) == 0;
}

static bool parse_ancestor(const char *text, struct lineage *lineage)
{
	const size_t len = sizeof(struct short_id);

	return lineage->ancestor_count < MAX_ANCESTORS && strlen(text) == 2 * len &&
	       hex_decode(lineage->ancestors[lineage->ancestor_count++].bytes, text, len);
}

/* Lines of other kinds are passed over, so that later releases can add some. */
static bool parse_line(char *value, struct provenance *record)
{
	const char *kind = strsep(&value, " ");

	if (!value)
		return false;
	if (strcmp(kind, "created") == 0)
		return parse_time(value, &record->lineage.created_us);
	if (strcmp(kind, "parent") == 0)
		return record->lineage.has_parent = id_from_hex(&record->lineage.parent, value);
	if (strcmp(kind, "ancestor") == 0)
		return parse_ancestor(value, &record->lineage);
	if (strcmp(kind, "tag") == 0)
		return layerfs_tag_check(value, NULL) == 0 &&
		       snprintf(record->tag, sizeof(record->tag), "%s", value) > 0;
	if (strcmp(kind, "tagged") == 0)
		return parse_time(value, &record->tagged_us);
	return strcmp(kind, "label") != 0 || parse_label(value, &record->labels);
}

static bool is_intact(const char *text, size_t len)
{
	char check[CHECK_BYTES + 1];

	if (len < strlen(FIRST_LINE) + CHECK_BYTES || memchr(text, 0, len))
		return false;
	len -= CHECK_BYTES;
	snprintf(check, sizeof(check), CHECK_FORMAT, (uint64_t)XXH3_64bits(text, len));
	return memcmp(text, FIRST_LINE, strlen(FIRST_LINE)) == 0 && text[len - 1] == '\n' &&
	       memcmp(text + len, check, CHECK_BYTES) == 0;
}

int provenance_parse(const char *text, size_t len, struct provenance *record,
		     struct layerfs_error *err)
{
	bool is_sound = is_intact(text, len);
	char *copy = is_sound ? strndup(text, len - CHECK_BYTES - 1) : NULL;

	if (is_sound && !copy)
		return error_no_memory(err);
	for (char *rest = copy; is_sound && rest;)
		is_sound = parse_line(strsep(&rest, "\n"), record);
	free(copy);
	if (is_sound)
		return 0;
	provenance_free(record);
	return error_set(err, -EBADMSG, "it is damaged");
}

static int load(const struct layerfs_store *store, const char *name, struct provenance *record,
		struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	int ret = store_read(store, AREA_PROVENANCE, name, MAX_PROVENANCE_BYTES, &text, &len, err);

	if (ret == 0 || ret == -EFBIG)
		ret = provenance_parse(text, len, record, err);
	return ret < 0 ? error_context(err, ret, "provenance/%s", name) : 0;
}

int provenance_load_named(const struct layerfs_store *store, const char *name,
			  struct provenance *record, struct layerfs_error *err)
{
	struct layerfs_id id;
	int ret;

	if (!store_name_owner(name, &id) || !string_starts(name + ID_HEX_DIGITS, TAG_SUFFIX))
		return -ENOENT;
	ret = load(store, name, record, err);
	if (ret < 0 || strcmp(provenance_name(&id, record->tag).text, name) == 0)
		return ret;
	provenance_free(record);
	return error_set(err, -EBADMSG, "provenance/%s: it is of another tag", name);
}

int provenance_load(const struct layerfs_store *store, const struct layerfs_id *id, const char *tag,
		    struct provenance *record, struct layerfs_error *err)
{
	return (tag ? provenance_load_named : load)(store, provenance_name(id, tag).text, record,
						    err);
}

static int tolerate(const struct layerfs_store *store, int ret, const struct layerfs_error *cause,
		    struct layerfs_error *err)
{
	if (ret == -EBADMSG || ret == -EIO)
		store_warn(store, "%s", cause->message);
	else if (ret < 0 && ret != -ENOENT)
		return error_set(err, ret, "%s", cause->message);
	return 0;
}

int provenance_of(const struct layerfs_store *store, const struct layerfs_id *id, const char *tag,
		  struct provenance *record, struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance own = { 0 };
	struct layerfs_error cause;
	int ret = tolerate(store, provenance_load(store, id, NULL, &own, &cause), &cause, err);

	if (ret < 0)
		return ret;
	ret = tag ? provenance_load(store, id, tag, record, &cause) : -ENOENT;
	record->lineage = own.lineage;
	/* After damage the time stays unknown: the tag may be much younger than its snapshot. */
	if (ret == -ENOENT)
		record->tagged_us = own.lineage.created_us;
	snprintf(record->tag, sizeof(record->tag), "%s", tag ?: "");
	return tolerate(store, ret, &cause, err);
}

static void print_lineage(FILE *out, const struct lineage *lineage)
{
	char hex[2 * sizeof(struct short_id) + 1];

	if (lineage->created_us)
		fprintf(out, "created %" PRIu64 "\n", lineage->created_us);
	if (lineage->has_parent)
		fprintf(out, "parent %s\n", id_hex(&lineage->parent).text);
	for (size_t i = 0; i < lineage->ancestor_count; i++) {
		hex_encode(hex, lineage->ancestors[i].bytes, sizeof(struct short_id));
		fprintf(out, "ancestor %s\n", hex);
	}
}

char *provenance_format(const struct provenance *record)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	FILE *out = open_memstream(&text, &len);
	bool failed;

	if (!out)
		return NULL;
	fputs(FIRST_LINE, out);
	print_lineage(out, &record->lineage);
	if (record->tag[0])
		fprintf(out, "tag %s\n", record->tag);
	if (record->tagged_us)
		fprintf(out, "tagged %" PRIu64 "\n", record->tagged_us);
	for (size_t i = 0; i < record->labels.count; i++) {
		fputs("label ", out);
		for (const uint8_t *byte = (uint8_t *)record->labels.items[i]; *byte; byte++)
			fprintf(out, needs_escape(*byte) ? "%%%02x" : "%c", *byte);
		fputc('\n', out);
	}
	if (fflush(out) == 0)
		fprintf(out, CHECK_FORMAT, (uint64_t)XXH3_64bits(text, len));
	failed = ferror(out);
	return fclose(out) != 0 || failed ? NULL : TAKE_PTR(text);
}

int provenance_stage(struct staging *staging, const struct layerfs_id *id,
		     const struct provenance *record, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = provenance_format(record);

	if (!text)
		return error_no_memory(err);
	return staging_put(staging, AREA_PROVENANCE,
			   provenance_name(id, record->tag[0] ? record->tag : NULL).text, text,
			   strlen(text), err);
}

struct lineage lineage_from(const struct layerfs_store *store, const struct layerfs_id *parent)
{
	struct lineage lineage = { .created_us = provenance_now_us(), .has_parent = parent };
	CLEANUP(provenance_free) struct provenance above = { 0 };

	if (!parent)
		return lineage;
	lineage.parent = *parent;
	if (provenance_load(store, parent, NULL, &above, NULL) < 0 || !above.lineage.has_parent)
		return lineage;
	memcpy(&lineage.ancestors[lineage.ancestor_count++], &above.lineage.parent,
	       sizeof(struct short_id));
	for (size_t i = 0; i < above.lineage.ancestor_count; i++)
		if (above.lineage.ancestor_count < MAX_ANCESTORS || i != MAX_ANCESTORS / 2)
			lineage.ancestors[lineage.ancestor_count++] = above.lineage.ancestors[i];
	return lineage;
}

int selector_check(const struct layerfs_selector *selector, struct layerfs_error *err)
{
	int ret = OPTIONS_CHECK(selector, 0, err);

	for (const char *const *label = selector->labels; ret == 0 && label && *label; label++)
		ret = layerfs_label_check(*label, err);
	return ret;
}

bool selector_is_empty(const struct layerfs_selector *selector)
{
	return !selector || (!selector->older_than_us && (!selector->labels || !*selector->labels));
}

bool selector_matches(const struct layerfs_selector *selector, uint64_t now_us,
		      const struct provenance *record)
{
	if (!selector)
		return true;
	for (const char *const *label = selector->labels; label && *label; label++)
		if (!labels_contain(&record->labels, *label))
			return false;
	return !selector->older_than_us || (record->tagged_us && record->tagged_us < now_us &&
					    now_us - record->tagged_us >= selector->older_than_us);
}
