#include "layers/remote/sealed_blobs.h"

#include "layers/read/checksum.h"

struct note {
	struct sidecar_key sidecar;
	char suffix[32];
};

/* One for each secret and registry. It holds for any encoding that the store may have. */
static struct note note_of(struct layerfs_store *store, const struct layerfs_id *layer,
			   const struct source *source)
{
	const struct location_parts registry = location_split(source->remote->location);
	const struct layerfs_id *alias = &source->seal.alias;
	struct note note = { .sidecar = { store, *layer, digest_of(alias, sizeof(*alias)) } };

	snprintf(note.suffix, sizeof(note.suffix), "blob-%.12s%08x", id_hex(alias).text,
		 (unsigned)XXH3_64bits(registry.host, strlen(registry.host)));
	return note;
}

void sealed_blob_note(struct layerfs_store *store, const struct layerfs_id *layer,
		      const struct source *source)
{
	const struct note note = note_of(store, layer, source);
	CLEANUP(freep) char *known = sidecar_read(&note.sidecar, note.suffix);
	CLEANUP(freep)
	char *text = string_format("%s %s", source->digest.text, source->remote->location);

	if (text && strcmp(text, known ?: "") != 0)
		sidecar_write(&note.sidecar, note.suffix, text);
}

char *sealed_blob_recall(struct layerfs_store *store, const struct layerfs_id *layer,
			 const struct source *source)
{
	const struct note note = note_of(store, layer, source);

	return sidecar_read(&note.sidecar, note.suffix);
}
