#include "layers/remote/backends/artifact.h"

#include <jansson.h>

#include "layers/remote/http/url.h"

#define TYPE_PREFIX "application/vnd.layerfs."
#define ARTIFACT_TYPE TYPE_PREFIX "snapshot.v1"
/* So that a reader that knows no parts asks for an upgrade, and does not report damage. */
#define ARTIFACT_IN_PARTS_TYPE TYPE_PREFIX "snapshot-in-parts.v1"
#define SIGNATURE_TYPE TYPE_PREFIX "signature.v1"
#define PLACEHOLDER_TYPE TYPE_PREFIX "removed-tag.v1"
#define PART_TYPE TYPE_PREFIX "layer-part.v1"
#define EMPTY_TYPE "application/vnd.oci.empty.v1+json"
#define TITLE "org.opencontainers.image.title"
#define REF_NAME "org.opencontainers.image.ref.name"
#define SNAPSHOT_KEY "vnd.layerfs.snapshot"
#define SIGNATURE_KEY "vnd.layerfs.signature"
#define PART_SUFFIX ".part"

static const struct blob_kind {
	enum store_area area;
	bool is_list; /* of a layer's parts */
	const char *media_type;
} blob_kinds[] = {
	{ AREA_SNAPSHOTS, false, TYPE_PREFIX "manifest.v1" },
	{ AREA_LAYERS, false, TYPE_PREFIX "layer.v1" },
	{ AREA_LAYERS, true, TYPE_PREFIX "layer-parts.v1" },
	{ AREA_SIGNATURES, false, TYPE_PREFIX "signatures.v1" },
	{ AREA_IMAGES, false, TYPE_PREFIX "images.v1" },
	{ AREA_PROVENANCE, false, TYPE_PREFIX "provenance.v1" },
	{ AREA_WORKING_SETS, false, TYPE_PREFIX "working-set.v1" },
};

/* True if @path is that of an object of this kind, whose ID it then gives. */
static bool is_path_of(const struct blob_kind *kind, const char *path, struct layerfs_id *id)
{
	const char *area = store_area_name(kind->area);

	return string_starts(path, area) && path[strlen(area)] == '/' &&
	       id_from_hex(id, path + strlen(area) + 1);
}

static json_t *describe_blob(const char *media_type, const struct remote_object *object)
{
	const struct digest digest = digest_is_of_parts(&object->digest)
					     ? digest_of_list(&object->digest)
					     : object->digest;

	return json_pack("{s:s, s:s, s:I, s:{s:s}}", "mediaType", media_type, "digest", digest.text,
			 "size", (json_int_t)object->size, "annotations", TITLE, object->path);
}

static json_t *describe_blobs(const struct inventory *inventory, bool *has_parts)
{
	const struct remote_object *objects = inventory->objects.items;
	json_auto_t *blobs = json_array();
	struct layerfs_id id;
	int failed = 0;

	for (const struct blob_kind *kind = blob_kinds; kind < blob_kinds + ARRAY_SIZE(blob_kinds);
	     kind++)
		for (size_t i = 0; i < inventory->objects.count; i++)
			if (is_path_of(kind, objects[i].path, &id) &&
			    kind->is_list == digest_is_of_parts(&objects[i].digest))
				failed |= json_array_append_new(
					blobs, describe_blob(kind->media_type, &objects[i]));
	for (size_t i = 0; i < inventory->objects.count; i++) {
		if (strstr(objects[i].path, PART_SUFFIX)) {
			failed |=
				json_array_append_new(blobs, describe_blob(PART_TYPE, &objects[i]));
			*has_parts = true;
		}
	}
	return failed ? NULL : TAKE_PTR(blobs);
}

static json_t *describe_empty_blob(void)
{
	const struct digest digest = digest_of(ARTIFACT_CONFIG, strlen(ARTIFACT_CONFIG));

	return json_pack("{s:s, s:s, s:i}", "mediaType", EMPTY_TYPE, "digest", digest.text, "size",
			 (int)strlen(ARTIFACT_CONFIG));
}

/* Takes @blobs and @annotations, which may be NULL. */
static char *encode_manifest(const char *type, json_t *blobs, json_t *annotations)
{
	json_auto_t *manifest =
		json_pack("{s:i, s:s, s:s, s:o, s:o, s:o*}", "schemaVersion", 2, "mediaType",
			  OCI_MANIFEST_TYPE, "artifactType", type, "config", describe_empty_blob(),
			  "layers", blobs, "annotations", annotations);

	return manifest ? json_dumps(manifest, JSON_COMPACT) : NULL;
}

char *artifact_encode(const struct inventory *inventory)
{
	bool has_parts = false;
	json_t *blobs = describe_blobs(inventory, &has_parts);

	return encode_manifest(has_parts ? ARTIFACT_IN_PARTS_TYPE : ARTIFACT_TYPE, blobs, NULL);
}

/* The digest of a blob, which cannot be the one that a layer in parts goes by. */
static bool blob_digest_parse(const char *text, struct digest *digest)
{
	return text && digest_parse(text, digest) && !digest_is_of_parts(digest);
}

/* Blobs of other types are passed over, so that later versions can add some. */
static int parse_blob(json_t *blob, struct inventory *inventory, size_t *manifests,
		      struct layerfs_error *err)
{
	const char *type = json_string_value(json_object_get(blob, "mediaType")), *digest, *path;
	const struct blob_kind *kind = NULL;
	struct remote_object object = { 0 };
	struct layerfs_id id;
	json_int_t size;

	for (size_t k = 0; type && k < ARRAY_SIZE(blob_kinds); k++)
		if (strcmp(type, blob_kinds[k].media_type) == 0)
			kind = &blob_kinds[k];
	if (!kind)
		return 0;
	if (json_unpack(blob, "{s:s, s:I, s:{s:s}}", "digest", &digest, "size", &size,
			"annotations", TITLE, &path) < 0 ||
	    size < 0 || !blob_digest_parse(digest, &object.digest) || !is_path_of(kind, path, &id))
		return error_set(err, -EBADMSG, "the artifact has a malformed descriptor");
	if (kind->is_list)
		object.digest = digest_of_parts(&object.digest);
	if (!object.digest.text[0])
		return error_set(err, -EBADMSG, "the artifact has a digest that is too long");
	snprintf(object.path, sizeof(object.path), "%s", path);
	object.size = (uint64_t)size;
	if (kind->area == AREA_SNAPSHOTS) {
		inventory->snapshot = id;
		++*manifests;
	}
	return array_push(&inventory->objects, object) < 0 ? error_no_memory(err) : 0;
}

static bool is_served_as_itself(const json_t *manifest, const char *content_type)
{
	const char *type = json_string_value(json_object_get(manifest, "mediaType"));

	return !type || !content_type ||
	       (strlen(type) == strcspn(content_type, "; \t") &&
		strncasecmp(type, content_type, strlen(type)) == 0);
}

int artifact_parse(const char *text, size_t len, const char *content_type,
		   struct inventory *inventory, struct layerfs_error *err)
{
	json_auto_t *manifest = json_loadb(text ?: "", len, JSON_REJECT_DUPLICATES, NULL);
	const char *type = json_string_value(json_object_get(manifest, "artifactType")) ?: "";
	json_t *blobs = json_object_get(manifest, "layers");
	size_t manifests = 0;

	if (!json_is_object(manifest))
		return error_set(err, -EBADMSG, "the artifact's manifest is not a JSON object");
	if (!is_served_as_itself(manifest, content_type))
		return error_set(err, -EMEDIUMTYPE,
				 "the manifest's mediaType is not its Content-Type");
	if (strcmp(type, PLACEHOLDER_TYPE) == 0)
		return error_set(err, TAG_LEAVING, "the tag is being removed");
	if (string_starts(type, TYPE_PREFIX) && strcmp(type, ARTIFACT_TYPE) != 0 &&
	    strcmp(type, ARTIFACT_IN_PARTS_TYPE) != 0 && strcmp(type, SIGNATURE_TYPE) != 0)
		return error_set(err, -EPROTONOSUPPORT,
				 "the artifact has the type %s, which needs a newer layerfs", type);
	inventory->exhaustive = true;
	for (size_t i = 0; i < json_array_size(blobs); i++) {
		int ret = parse_blob(json_array_get(blobs, i), inventory, &manifests, err);

		if (ret < 0)
			return ret;
	}
	/* The blobs decide, since older tools drop artifactType when they copy. */
	if (manifests != 1)
		return error_set(err, -EMEDIUMTYPE, "this is not a layerfs snapshot");
	inventory_sort(inventory);
	return 0;
}

int part_list_add(struct part_list *list, const struct digest *digest, uint64_t size)
{
	const struct part part = { *digest, { list->layer_bytes, size } };

	list->layer_bytes += size;
	return array_push(&list->parts, part);
}

void part_list_free(struct part_list *list)
{
	free(list->parts.items);
}

char *part_list_encode(const struct part_list *list)
{
	json_auto_t *object = json_pack("{s:[]}", "parts");

	for (size_t i = 0; i < list->parts.count; i++) {
		const struct part *part = &list->parts.items[i];

		if (json_array_append_new(json_object_get(object, "parts"),
					  json_pack("{s:s, s:I}", "digest", part->digest.text,
						    "size", (json_int_t)part->span.size)) < 0)
			return NULL;
	}
	return json_dumps(object, JSON_COMPACT);
}

int part_list_parse(const char *text, size_t len, struct part_list *list, struct layerfs_error *err)
{
	json_auto_t *object = json_loadb(text ?: "", len, JSON_REJECT_DUPLICATES, NULL);
	json_t *parts = json_object_get(object, "parts");

	/* The first is asked for even if there is none, so that an empty list is malformed. */
	for (size_t i = 0; i == 0 || i < json_array_size(parts); i++) {
		const char *digest_text;
		struct digest digest;
		json_int_t size;

		if (json_unpack(json_array_get(parts, i), "{s:s, s:I}", "digest", &digest_text,
				"size", &size) < 0 ||
		    !blob_digest_parse(digest_text, &digest) || size <= 0 ||
		    (uint64_t)size > INT64_MAX - list->layer_bytes)
			return error_set(err, -EBADMSG, "its list of parts is malformed");
		if (part_list_add(list, &digest, (uint64_t)size) < 0)
			return error_no_memory(err);
	}
	list->text_bytes = len;
	return 0;
}

int artifact_add_parts(struct inventory *inventory, const struct remote_object *layer,
		       const struct part_list *list)
{
	struct remote_object blob = *layer;
	size_t len = strlen(layer->path);
	int ret;

	blob.size = list->text_bytes;
	ret = array_push(&inventory->objects, blob);
	for (size_t i = 0; ret == 0 && i < list->parts.count; i++) {
		snprintf(blob.path + len, sizeof(blob.path) - len, PART_SUFFIX "%04zu", i + 1);
		blob.digest = list->parts.items[i].digest;
		blob.size = list->parts.items[i].span.size;
		ret = array_push(&inventory->objects, blob);
	}
	return ret;
}

/* The ID keeps two snapshots from sharing a manifest, whose deletion would take all its tags. */
char *signature_manifest_encode(const struct layerfs_id *id, const char *record)
{
	json_t *annotations = json_pack("{s:s+, s:s*}", SNAPSHOT_KEY, ID_PREFIX, id_hex(id).text,
					SIGNATURE_KEY, record);

	if (!annotations)
		return NULL;
	return encode_manifest(SIGNATURE_TYPE, json_pack("[o]", describe_empty_blob()),
			       annotations);
}

char *placeholder_manifest_encode(const char *tag)
{
	json_t *annotations = json_pack("{s:s}", REF_NAME, tag);

	if (!annotations)
		return NULL;
	return encode_manifest(PLACEHOLDER_TYPE, json_pack("[o]", describe_empty_blob()),
			       annotations);
}

/* The string object[@key][@inner_key], or NULL. */
static const char *inner_string(const json_t *object, const char *key, const char *inner_key)
{
	return json_string_value(json_object_get(json_object_get(object, key), inner_key));
}

char *signature_manifest_parse(const char *text, size_t len)
{
	json_auto_t *manifest = json_loadb(text ?: "", len, 0, NULL);
	const char *record = inner_string(manifest, "annotations", SIGNATURE_KEY);

	return record ? strdup(record) : NULL;
}

/* Some tools write the whole REPOSITORY:TAG. */
static const char *name_of(const json_t *entry)
{
	const char *own = inner_string(entry, "annotations", REF_NAME) ?: "";
	const char *colon = strrchr(own, ':');

	return colon ? colon + 1 : own;
}

int index_list_names(const char *text, size_t len, entry_list *names, struct layerfs_error *err)
{
	json_auto_t *index = json_loadb(text ?: "", len, JSON_REJECT_DUPLICATES, NULL);
	const json_t *manifests = json_object_get(index, "manifests");
	int ret = json_is_array(manifests) ? 0 : error_set(err, -EBADMSG, "the index is malformed");

	for (size_t i = 0; ret == 0 && i < json_array_size(manifests); i++)
		if (*name_of(json_array_get(manifests, i)))
			ret = entry_list_add_tag(names, name_of(json_array_get(manifests, i)), err);
	return ret;
}

int index_parse(const char *text, size_t len, const char *name, index_entry_list *entries,
		struct layerfs_error *err)
{
	json_auto_t *index = json_loadb(text ?: "", len, JSON_REJECT_DUPLICATES, NULL);
	const json_t *manifests = json_object_get(index, "manifests");

	if (!json_is_array(manifests) || json_object_get(index, "layers"))
		return -EMEDIUMTYPE;
	for (size_t i = 0; i < json_array_size(manifests); i++) {
		const json_t *manifest = json_array_get(manifests, i);
		const char *type = json_string_value(json_object_get(manifest, "mediaType")) ?: "";
		struct index_entry entry;

		if ((name && strcmp(name_of(manifest), name) != 0) ||
		    (strcmp(type, OCI_MANIFEST_TYPE) != 0 && strcmp(type, OCI_INDEX_TYPE) != 0 &&
		     strcmp(type, DOCKER_INDEX_TYPE) != 0))
			continue;
		if (!blob_digest_parse(json_string_value(json_object_get(manifest, "digest")),
				       &entry.digest))
			return error_set(err, -EBADMSG, "the index has a malformed descriptor");
		snprintf(entry.architecture, sizeof(entry.architecture), "%s",
			 inner_string(manifest, "platform", "architecture") ?: "");
		if (array_push(entries, entry) < 0)
			return error_no_memory(err);
	}
	return 0;
}
