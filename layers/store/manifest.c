#include "layers/store/manifest.h"

#include <inttypes.h>

#include "verify/terrapin.h"

#define FIRST_WORDS "layerfs-snapshot "
#define LAYER_LINE_BYTES (strlen("layer ") + ID_HEX_DIGITS + 1)

int manifest_compare_paths(const char *a, const char *b)
{
	while (*a && *a == *b) {
		a++;
		b++;
	}
	return (*a == '/' ? 1 : 2 * (uint8_t)*a) - (*b == '/' ? 1 : 2 * (uint8_t)*b);
}

static int entry_compare(const void *a, const void *b)
{
	return manifest_compare_paths(((const struct manifest_entry *)a)->path,
				      ((const struct manifest_entry *)b)->path);
}

const struct manifest_entry *manifest_find(const struct manifest *manifest, const char *path)
{
	const struct manifest_entry key = { .path = (char *)path };

	if (manifest->entry_count == 0)
		return NULL;
	return bsearch(&key, manifest->entries, manifest->entry_count, sizeof(key), entry_compare);
}

static bool is_word(const char *name, size_t len, const char *word)
{
	return len == strlen(word) && memcmp(name, word, len) == 0;
}

int layerfs_file_name_check(const char *path, struct layerfs_error *err)
{
	size_t len = strcspn(path, "/");
	int depth = 0;

	if (strlen(path) > MAX_PATH_BYTES)
		return error_set(err, -EINVAL,
				 "name '%.64s...' is longer than the limit of %zu bytes", path,
				 MAX_PATH_BYTES);
	if (is_word(path, len, "MANIFEST") || is_word(path, len, "LAYERS") ||
	    is_word(path, len, "MAPS"))
		return error_set(err, -EINVAL,
				 "name '%.*s' is reserved by the mount; rename the file", (int)len,
				 path);
	for (const char *name = path;; name += len + 1) {
		len = strcspn(name, "/");
		if (len == 0 || is_word(name, len, ".") || is_word(name, len, ".."))
			return error_set(err, -EINVAL,
					 "name '%s' must be a relative path without '.', '..' or "
					 "empty parts",
					 path);
		if (len > MAX_NAME_BYTES)
			return error_set(
				err, -EINVAL,
				"name '%.64s...' has a part longer than the limit of %zu bytes",
				path, MAX_NAME_BYTES);
		if (++depth > MAX_PATH_DEPTH)
			return error_set(err, -EINVAL,
					 "name '%s' is deeper than the limit of %d levels", path,
					 MAX_PATH_DEPTH);
		if (name[len] == '\0')
			return 0;
	}
}

static bool needs_escape(uint8_t byte)
{
	return byte <= ' ' || byte > '~' || byte == '%';
}

/* Takes @word off the front of *@line, which ends in a newline. */
static bool take_word(const char **line, const char *word)
{
	if (strncmp(*line, word, strlen(word)) != 0)
		return false;
	*line += strlen(word);
	return true;
}

static int parse_path(const char *text, char *path, struct layerfs_error *err)
{
	size_t len = 0;

	for (; *text != '\n' && len <= MAX_PATH_BYTES; text++) {
		uint8_t byte = (uint8_t)*text;
		bool escaped = byte == '%' && hex_decode(&byte, text + 1, 1);

		if (byte == 0 || escaped != needs_escape(byte))
			return error_set(err, -EBADMSG,
					 "a name is not escaped in the canonical way");
		path[len++] = (char)byte;
		text += escaped ? 2 : 0;
	}
	path[len] = '\0';
	return layerfs_file_name_check(path, err);
}

static int check_place(const struct manifest *manifest, char *path, struct layerfs_error *err)
{
	const struct manifest_entry *parent;
	char *slash = strrchr(path, '/');

	if (manifest->entry_count > 0 &&
	    manifest_compare_paths(manifest->entries[manifest->entry_count - 1].path, path) >= 0)
		return error_set(err, -EBADMSG, "'%s' is out of order or listed twice", path);
	if (!slash)
		return 0;
	*slash = '\0';
	parent = manifest_find(manifest, path);
	*slash = '/';
	if (!parent || !parent->is_directory)
		return error_set(err, -EBADMSG, "'%s' is in no listed directory", path);
	return 0;
}

static int parse_entry(struct manifest *manifest, const char *line, struct layerfs_error *err)
{
	struct manifest_entry entry = { .layers = manifest->layers + manifest->layer_count };
	char path[MAX_PATH_BYTES + 2];

	if (take_word(&line, "directory ")) {
		entry.is_directory = true;
	} else if (take_word(&line, "file ")) {
		size_t digits = strcspn(line, " \n");

		if (line[digits] != ' ' || !decimal_parse(line, digits, &entry.length))
			return error_set(err, -EBADMSG, "a file's length is malformed");
		if (entry.length > MAX_FILE_BYTES)
			return error_set(err, -EBADMSG, "a file is longer than the limit of %s",
					 size_text(MAX_FILE_BYTES).text);
		line += digits + 1;
	} else {
		return error_set(err, -EBADMSG, "a line is of no known kind");
	}
	if (parse_path(line, path, err) < 0 || check_place(manifest, path, err) < 0)
		return -EBADMSG;
	entry.path = strdup(path);
	if (!entry.path)
		return error_no_memory(err);
	manifest->entries[manifest->entry_count++] = entry;
	return 0;
}

static int parse_layer(struct manifest *manifest, const char *hex, struct layerfs_error *err)
{
	struct manifest_entry *file =
		manifest->entry_count ? &manifest->entries[manifest->entry_count - 1] : NULL;
	struct layerfs_id id;

	if (!hex_decode(id.bytes, hex, sizeof(id.bytes)) || hex[ID_HEX_DIGITS] != '\n')
		return error_set(err, -EBADMSG, "a layer's ID is malformed");
	if (!file || file->is_directory)
		return error_set(err, -EBADMSG, "a layer belongs to no file");
	if (file->layer_count == MAX_STACK_LAYERS)
		return error_set(err, -EBADMSG, "'%s' has more layers than the limit of %zu",
				 file->path, MAX_STACK_LAYERS);
	manifest->layers[manifest->layer_count++] = id;
	file->layer_count++;
	return 0;
}

static int parse_first_line(const char *line, struct layerfs_error *err)
{
	uint64_t format;

	if (!take_word(&line, FIRST_WORDS) || !decimal_parse(line, strcspn(line, "\n"), &format) ||
	    format == 0)
		return error_set(err, -EBADMSG, "it does not begin like a manifest");
	if (format > STORE_FORMAT)
		return error_set(err, -EPROTONOSUPPORT,
				 "it has format %" PRIu64 ", and this layerfs reads format %d; "
				 "upgrade layerfs",
				 format, STORE_FORMAT);
	return 0;
}

static const char *next_line(const char *line)
{
	return strchrnul(line, '\n') + 1;
}

static int parse_text(struct manifest *manifest, struct layerfs_error *err)
{
	const char *text = manifest->text, *end = text + manifest->text_len;
	size_t entries = 0;
	int ret = parse_first_line(text, err);

	if (ret < 0)
		return ret;
	if (end[-1] != '\n' || strlen(text) != manifest->text_len)
		return error_set(err, -EBADMSG, "it is not lines of text");
	for (const char *line = next_line(text); line < end; line = next_line(line))
		entries += strncmp(line, "layer ", strlen("layer ")) != 0;
	if (entries > MAX_SNAPSHOT_ENTRIES)
		return error_set(err, -EBADMSG, "more files and directories than the limit of %zu",
				 MAX_SNAPSHOT_ENTRIES);

	manifest->entries = calloc(entries + 1, sizeof(*manifest->entries));
	manifest->layers = calloc(manifest->text_len / LAYER_LINE_BYTES + 1, sizeof(manifest->id));
	if (!manifest->entries || !manifest->layers)
		return error_no_memory(err);
	for (const char *line = next_line(text); ret == 0 && line < end; line = next_line(line))
		ret = take_word(&line, "layer ") ? parse_layer(manifest, line, err)
						 : parse_entry(manifest, line, err);
	return ret;
}

/* Takes @text, which ends in a NUL. @id may be NULL for text that was just made. */
static int adopt_text(char *text, size_t len, const struct layerfs_id *id, struct manifest **out,
		      struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = calloc(1, sizeof(*manifest));
	int ret;

	if (!manifest) {
		free(text);
		return error_no_memory(err);
	}
	manifest->text = text;
	manifest->text_len = len;
	terrapin_id_of(text, len, &manifest->id);
	if (id && !id_equal(id, &manifest->id))
		return error_set(err, -EBADMSG, "snapshot %s: the manifest does not match its ID",
				 id_hex(id).text);
	ret = parse_text(manifest, err);
	if (ret < 0) {
		if (err)
			err->code = ret;
		return error_context(err, ret, "snapshot %s: manifest", id_hex(&manifest->id).text);
	}
	*out = TAKE_PTR(manifest);
	return 0;
}

static int too_large(const struct layerfs_id *id, struct layerfs_error *err)
{
	return error_set(err, -EBADMSG, "snapshot %s: the manifest is larger than the limit of %s",
			 id_hex(id).text, size_text(MAX_MANIFEST_BYTES).text);
}

int manifest_parse(const char *text, size_t len, const struct layerfs_id *id,
		   struct manifest **manifest, struct layerfs_error *err)
{
	char *copy;

	if (len > MAX_MANIFEST_BYTES)
		return too_large(id, err);
	copy = malloc(len + 1);
	if (!copy)
		return error_no_memory(err);
	memcpy(copy, text, len);
	copy[len] = '\0';
	return adopt_text(copy, len, id, manifest, err);
}

int manifest_load(const struct layerfs_store *store, const struct layerfs_id *id,
		  struct manifest **manifest, struct layerfs_error *err)
{
	char *text;
	size_t len;
	int ret = store_read(store, AREA_SNAPSHOTS, id_hex(id).text, MAX_MANIFEST_BYTES, &text,
			     &len, err);

	if (ret == -ENOENT)
		return error_set(err, ret, "no snapshot %s in store %s", id_hex(id).text,
				 store->path);
	if (ret == -EFBIG)
		return too_large(id, err);
	return ret < 0 ? ret : adopt_text(text, len, id, manifest, err);
}

static void print_entry(FILE *out, const struct manifest_entry *entry)
{
	if (entry->is_directory)
		fputs("directory ", out);
	else
		fprintf(out, "file %" PRIu64 " ", entry->length);
	for (const uint8_t *byte = (const uint8_t *)entry->path; *byte; byte++)
		fprintf(out, needs_escape(*byte) ? "%%%02x" : "%c", *byte);
	fputc('\n', out);
	for (size_t i = 0; i < entry->layer_count; i++)
		fprintf(out, "layer %s\n", id_hex(&entry->layers[i]).text);
}

int manifest_build(struct manifest_entry *entries, size_t count, struct manifest **manifest,
		   struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	FILE *out = open_memstream(&text, &len);
	bool failed;

	if (!out)
		return error_no_memory(err);
	if (count > 0)
		qsort(entries, count, sizeof(*entries), entry_compare);
	fprintf(out, FIRST_WORDS "%d\n", STORE_FORMAT);
	for (size_t i = 0; i < count; i++)
		print_entry(out, &entries[i]);
	failed = ferror(out);
	if (fclose(out) != 0 || failed)
		return error_no_memory(err);
	if (len > MAX_MANIFEST_BYTES)
		return error_set(
			err, -EFBIG,
			"the manifest would be larger than the limit of %s; flatten the parent",
			size_text(MAX_MANIFEST_BYTES).text);
	return adopt_text(TAKE_PTR(text), len, NULL, manifest, err);
}

void manifest_free(struct manifest *manifest)
{
	if (!manifest)
		return;
	for (size_t i = 0; i < manifest->entry_count; i++)
		free(manifest->entries[i].path);
	free(manifest->entries);
	free(manifest->layers);
	free(manifest->text);
	free(manifest);
}

const struct manifest_entry *manifest_find_in(const struct manifest *manifest,
					      const struct manifest_entry *directory,
					      const char *name)
{
	char path[MAX_PATH_BYTES + 1];

	if ((size_t)snprintf(path, sizeof(path), "%s%s%s", directory ? directory->path : "",
			     directory ? "/" : "", name) >= sizeof(path))
		return NULL;
	return manifest_find(manifest, path);
}

int manifest_layers(const struct manifest *manifest, id_list *layers, struct layerfs_error *err)
{
	if (array_reserve(layers, manifest->layer_count) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < manifest->layer_count; i++)
		layers->items[layers->count++] = manifest->layers[i];
	id_list_sort(layers);
	return 0;
}
