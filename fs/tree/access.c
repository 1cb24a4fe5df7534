#include "fs/tree/access.h"

#include "fs/daemon/log.h"
#include "layers/records/image_choice.h"
#include "layers/records/image_record.h"
#include "layers/records/signature.h"
#include "layers/store/tag.h"

struct access {
	struct layerfs_store *store;
	const struct mount_options *options;
	struct tenant *tenant; /* NULL without --only */

	struct trust trust;
	pthread_mutex_t lock;
	id_list signed_snapshots, signed_layers; /* those found so far */
};

int access_resolve_only(struct layerfs_store *store, struct mount_options *options,
			struct layerfs_error *err)
{
	for (size_t i = 0; i < options->only_count; i++) {
		struct only_snapshot *only = &options->only[i];
		struct layerfs_id tagged;
		int ret = name_resolve(store, only->name, &only->id, err);

		if (ret < 0)
			return ret;
		if (layerfs_tag_check(only->name, NULL) < 0 ||
		    tag_read(store, only->name, &tagged, NULL) < 0)
			only->name[0] = '\0';
	}
	return 0;
}

/* Leaves @layers unsorted. */
static int add_layers_of(const struct layerfs_store *store, const struct layerfs_id *snapshot,
			 id_list *layers, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	int ret = manifest_load(store, snapshot, &manifest, err);

	for (size_t i = 0; ret == 0 && i < manifest->layer_count; i++)
		if (array_push(layers, manifest->layers[i]) < 0)
			ret = error_no_memory(err);
	return ret;
}

int access_new(struct layerfs_store *store, const struct mount_options *options, bool is_reload,
	       struct access **out, struct layerfs_error *err)
{
	CLEANUP(access_freep) struct access *access = calloc(1, sizeof(*access));
	int ret;

	if (!access)
		return error_no_memory(err);
	access->store = store;
	access->options = options;
	pthread_mutex_init(&access->lock, NULL);
	if (options->trust[0]) {
		ret = trust_load(&access->trust, options->trust, err);
		/* To refuse the reload would leave the last key trusted. */
		if (ret == -ENOKEY && is_reload)
			log_line(LOG_WARNING, "%s holds no key, so nothing is trusted",
				 options->trust);
		else if (ret < 0)
			return ret;
	}
	ret = options->only_count ? tenant_new(store, options, &access->tenant, err) : 0;
	if (ret == 0)
		*out = TAKE_PTR(access);
	return ret;
}

void access_free(struct access *access)
{
	if (!access)
		return;
	tenant_free(access->tenant);
	free(access->signed_snapshots.items);
	free(access->signed_layers.items);
	trust_clear(&access->trust);
	free(access);
}

struct tenant *access_tenant(const struct access *access)
{
	return access->tenant;
}

static int refresh(struct access *access, struct layerfs_error *err)
{
	return access->tenant ? tenant_refresh(access->tenant, err) : 0;
}

/* As of the last refresh(). */
static bool hides(const struct access *access, enum store_area area, const struct layerfs_id *id)
{
	if (access->tenant && !tenant_has(access->tenant, area, id))
		return true;
	return !store_has(access->store, area, id) &&
	       !(area == AREA_LAYERS && store_has(access->store, AREA_PARTIAL, id));
}

static int check_shown(struct access *access, enum store_area area, const struct layerfs_id *id,
		       struct layerfs_error *err)
{
	int ret;

	if (!hides(access, area, id))
		return 0;
	ret = refresh(access, err);
	if (ret == 0 && hides(access, area, id))
		return error_set(err, -ENOENT, "no %s %s",
				 area == AREA_LAYERS ? "layer" : "snapshot", id_hex(id).text);
	return ret;
}

int access_snapshot(struct access *access, const struct layerfs_id *id, struct layerfs_error *err)
{
	int ret = check_shown(access, AREA_SNAPSHOTS, id, err);

	if (ret < 0 || !access->options->trust[0])
		return ret;
	return snapshot_check_trust(access->store, id, &access->trust, err);
}

/* Tenants may share a snapshot, so to have a clone's snapshot gives no right to the clone. */
int access_clone(struct access *access, const struct clone *clone, struct layerfs_error *err)
{
	if (access->tenant && clone->head.grantee != tenant_grantee(access->tenant))
		return error_set(err, -ENOENT, "no clone '%s'", clone->name);
	if (!access->options->trust[0])
		return 0;
	return snapshot_check_trust(access->store, &clone->head.snapshot, &access->trust, err);
}

/* Adds the layers of the snapshots that were signed since the last time. Hold the lock. */
static int find_signed_layers(struct access *access, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list candidates = { 0 };
	const size_t known = access->signed_snapshots.count;
	int ret = store_list(access->store, AREA_SIGNATURES, &candidates, err);

	for (size_t i = 0; ret == 0 && i < candidates.count; i++) {
		const struct layerfs_id *id = &candidates.items[i];
		const id_list sorted = { .items = access->signed_snapshots.items, .count = known };

		if (!id_list_find(&sorted, id) && !hides(access, AREA_SNAPSHOTS, id) &&
		    access_snapshot(access, id, NULL) == 0 &&
		    add_layers_of(access->store, id, &access->signed_layers, NULL) == 0 &&
		    array_push(&access->signed_snapshots, *id) < 0)
			ret = error_no_memory(err);
	}
	id_list_sort(&access->signed_snapshots);
	id_list_sort(&access->signed_layers);
	return ret;
}

static int check_layer_trust(struct access *access, const struct layerfs_id *id,
			     struct layerfs_error *err)
{
	LOCK_SCOPE(&access->lock);
	int ret = id_list_find(&access->signed_layers, id) ? 0 : find_signed_layers(access, err);

	if (ret == 0 && !id_list_find(&access->signed_layers, id))
		return error_set(err, -EBADMSG,
				 "layer %s is in no snapshot that a trusted key signed",
				 id_hex(id).text);
	return ret;
}

int access_layer(struct access *access, const struct layerfs_id *id, struct layerfs_error *err)
{
	int ret = check_shown(access, AREA_LAYERS, id, err);

	if (ret < 0 || !access->options->trust[0])
		return ret;
	return check_layer_trust(access, id, err);
}

int access_image(struct access *access, const struct layerfs_id *image, struct layerfs_id *snapshot,
		 const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(array_freep) image_claim_list claims = { 0 };
	CLEANUP(array_freep) id_list allowed = { 0 };
	int ret;

	ret = refresh(access, err) ?: image_claims_list(access->store, image, &claims, err);
	if (ret < 0)
		return ret;
	ret = error_set(err, -ENOENT, "no image %s", id_hex(image).text);
	for (size_t i = 0; i < claims.count; i++) {
		const struct layerfs_id *claimant = &claims.items[i].snapshot;

		if (hides(access, AREA_SNAPSHOTS, claimant))
			continue;
		ret = access_snapshot(access, claimant, err);
		if (ret == 0 && array_push(&allowed, *claimant) < 0)
			return error_no_memory(err);
	}
	if (allowed.count == 0)
		return ret;
	*snapshot = image_choose(access->store, image, &allowed, mode);
	return 0;
}

int access_tag(struct access *access, const char *name, struct layerfs_id *id,
	       struct layerfs_error *err)
{
	return access->tenant ? tenant_tag(access->tenant, name, id, err)
			      : tag_read(access->store, name, id, err);
}

static int each_image(struct access *access,
		      int (*visit)(void *context, const char *name, struct layerfs_error *err),
		      void *context, struct layerfs_error *err)
{
	CLEANUP(array_freep) image_claim_list claims = { 0 };
	int ret = image_claims_list(access->store, NULL, &claims, err);

	for (size_t i = 0; ret == 0 && i < claims.count; i++)
		if (!hides(access, AREA_SNAPSHOTS, &claims.items[i].snapshot))
			ret = visit(context, id_hex(&claims.items[i].image).text, err);
	return ret;
}

static int each_of_tenant(struct access *access, enum store_area area,
			  int (*visit)(void *context, const char *name, struct layerfs_error *err),
			  void *context, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list ids = { 0 };
	int ret = tenant_list(access->tenant, area, &ids, err);

	for (size_t i = 0; ret == 0 && i < ids.count; i++)
		if (!hides(access, area, &ids.items[i]))
			ret = visit(context, id_hex(&ids.items[i]).text, err);
	return ret;
}

int access_each(struct access *access, enum store_area area,
		int (*visit)(void *context, const char *name, struct layerfs_error *err),
		void *context, struct layerfs_error *err)
{
	int ret;

	ret = refresh(access, err);
	if (ret < 0)
		return ret;
	if (area == AREA_IMAGES)
		return each_image(access, visit, context, err);
	if (access->tenant && area == AREA_TAGS)
		return tenant_each_tag(access->tenant, visit, context, err);
	if (access->tenant)
		return each_of_tenant(access, area, visit, context, err);
	if (area == AREA_LAYERS)
		ret = store_each(access->store, AREA_PARTIAL, visit, context, err);
	return ret < 0 ? ret : store_each(access->store, area, visit, context, err);
}
