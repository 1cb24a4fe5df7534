#include "layers/lazy/origin.h"

#include <jansson.h>

#include "layers/lazy/copy/partial.h"
#include "layers/remote/backends/sidecar.h"

#define MAX_ORIGIN_BYTES (128 * KIB)
#define FETCHED_SUFFIX "fetched"

static bool parse_seal(const char *alias, const char *key, struct seal *seal)
{
	seal->is_set = alias || key;
	return !seal->is_set || (alias && key && id_from_hex(&seal->alias, alias) &&
				 secret_parse(key, strlen(key), &seal->key));
}

static int parse_source(struct network *network, json_t *entry, struct source *source,
			struct layerfs_error *err)
{
	struct remote_settings settings = { 0 };
	const char *digest = NULL, *snapshot = NULL, *alias = NULL, *key = NULL;
	int plain_http = false;

	*source = (struct source){ 0 };
	if (json_unpack(entry, "{s:s, s?b, s?s, s?s, s?s, s?s, s?s, s?s}", "remote",
			&settings.location, "plain_http", &plain_http, "endpoint",
			&settings.endpoint, "region", &settings.region, "digest", &digest,
			"snapshot", &snapshot, "alias", &alias, "key", &key) < 0 ||
	    !parse_seal(alias, key, &source->seal) ||
	    (digest && !digest_parse(digest, &source->digest)) ||
	    (snapshot && !id_from_hex(&source->snapshot, snapshot)))
		return -EBADMSG;
	settings.plain_http = plain_http;
	return network_remote(network, &settings, &source->remote, err);
}

int origin_parse(struct network *network, const char *text, size_t len, struct sources *sources,
		 struct layerfs_error *err)
{
	json_auto_t *origin = json_loadb(text, len, 0, NULL);
	json_t *entries = json_object_get(origin, "sources");
	int ret = -EBADMSG;

	sources->count = 0;
	for (size_t i = 0; i < MIN(json_array_size(entries), MAX_SOURCES); i++) {
		ret = parse_source(network, json_array_get(entries, i),
				   &sources->items[sources->count], err);
		sources->count += ret == 0;
	}
	if (sources->count)
		return 0;
	if (ret == -EBADMSG)
		return error_set(err, ret, "the record of its remotes is damaged; pull it again");
	return ret;
}

int origin_load(struct network *network, const struct layerfs_id *layer, struct sources *sources,
		struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len;
	int ret = store_read(network->store, AREA_PARTIAL, id_hex(layer).text, MAX_ORIGIN_BYTES,
			     &text, &len, err);

	return ret < 0 ? ret : origin_parse(network, text, len, sources, err);
}

static json_t *describe(const struct source *source)
{
	const struct remote *remote = source->remote;
	bool is_registry = remote->kind == REMOTE_OCI;
	const struct seal *seal = &source->seal;
	char key[2 * sizeof(seal->key) + 1];

	hex_encode(key, seal->key.bytes, sizeof(seal->key));
	return json_pack(
		"{s:s, s:o*, s:s*, s:s*, s:s*, s:s*, s:s*, s:s*}", "remote", remote->location,
		"plain_http", is_registry && remote->plain_http ? json_true() : NULL, "endpoint",
		remote->endpoint, "region", remote->region, "digest",
		is_registry ? source->digest.text : NULL, "snapshot",
		is_registry ? id_hex(&source->snapshot).text : NULL, "alias",
		seal->is_set ? id_hex(&seal->alias).text : NULL, "key", seal->is_set ? key : NULL);
}

static bool lists_source(const struct sources *sources, const struct source *source)
{
	for (size_t i = 0; i < sources->count; i++)
		if (source_is_same(&sources->items[i], source))
			return true;
	return false;
}

static bool has_key(const struct sources *sources)
{
	for (size_t i = 0; i < sources->count; i++)
		if (sources->items[i].seal.is_set)
			return true;
	return false;
}

int origin_stage(struct network *network, struct staging *staging, const struct layerfs_id *layer,
		 const struct sources *sources, struct layerfs_error *err)
{
	json_auto_t *origin = json_pack("{s:[]}", "sources");
	struct sources all = *sources, before = { 0 };
	CLEANUP(freep) char *text = NULL;

	origin_load(network, layer, &before, NULL);
	for (size_t i = 0; i < before.count && all.count < MAX_SOURCES; i++)
		if (!lists_source(&all, &before.items[i]))
			all.items[all.count++] = before.items[i];
	for (size_t i = 0; i < all.count; i++)
		if (json_array_append_new(json_object_get(origin, "sources"),
					  describe(&all.items[i])) < 0)
			return error_set(err, -EINVAL, "cannot record %s: its name must be UTF-8",
					 all.items[i].remote->location);
	text = json_dumps(origin, JSON_INDENT(2));
	if (!text)
		return error_no_memory(err);
	return (has_key(&all) ? staging_put_private : staging_put)(
		staging, AREA_PARTIAL, id_hex(layer).text, text, strlen(text), err);
}

static struct sidecar_key sidecar_of_file(struct layerfs_store *store,
					  const struct layerfs_id *layer, const struct stat *file)
{
	const uint64_t identity[] = { file->st_ino, (uint64_t)file->st_mtim.tv_sec,
				      (uint64_t)file->st_mtim.tv_nsec };

	return (struct sidecar_key){ store, *layer, digest_of(identity, sizeof(identity)) };
}

void origin_note_fetched(struct layerfs_store *store, const struct layerfs_id *layer, int fd)
{
	struct sidecar_key sidecar;
	struct stat file;

	if (!store_has(store, AREA_PARTIAL, layer) || fstat(fd, &file) < 0)
		return;
	sidecar = sidecar_of_file(store, layer, &file);
	sidecar_write(&sidecar, FETCHED_SUFFIX, "");
}

bool origin_was_fetched(struct layerfs_store *store, const struct layerfs_id *layer,
			const struct stat *file)
{
	const struct sidecar_key sidecar = sidecar_of_file(store, layer, file);
	CLEANUP(freep) char *note = sidecar_read(&sidecar, FETCHED_SUFFIX);

	return note;
}

void origin_remove(struct layerfs_store *store, const struct layerfs_id *layer)
{
	unlinkat(store->area_fds[AREA_PARTIAL], id_hex(layer).text, 0);
	sidecar_remove(&(struct sidecar_key){ store, .layer = *layer }, FETCHED_SUFFIX);
	partial_remove(store, layer);
}
