#include <layerfs/remote.h>

#include "cli/listing.h"
#include "cli/remote.h"
#include "cli/store.h"
#include "cli/values.h"

struct verification {
	const struct invocation *call;
	struct layerfs_store *store;
	struct layerfs_listing *listing; /* once it is needed */
	json_t *damage;
};

static void verification_free(struct verification *verification)
{
	json_decref(verification->damage);
	layerfs_listing_free(verification->listing);
	layerfs_store_close(verification->store);
}

static int list_once(struct verification *verification, struct layerfs_error *err)
{
	return verification->listing
		       ? 0
		       : layerfs_list(verification->store, NULL, &verification->listing, err);
}

static void print_damage(void *context, const struct layerfs_damage *damage)
{
	struct verification *verification = context;
	const bool listed = list_once(verification, NULL) == 0, as_text = !verification->call->json;
	json_t *hurts = json_array();

	progress_bar_stop();
	if (as_text)
		puts(damage->message);
	for (size_t i = 0; i < damage->hurt_count; i++) {
		const struct layerfs_id *id = &damage->hurts[i];
		const struct layerfs_snapshot_info *hurt =
			listed ? layerfs_listing_snapshot(verification->listing, id) : NULL;

		json_append(&hurts,
			    json_pack("{so so}", "id", json_id(id), "tags", json_tags(hurt)));
		if (as_text) {
			printf("  hurts %s  ", shown_id(id).text);
			print_tags(hurt);
			putchar('\n');
		}
	}
	json_append(&verification->damage, json_pack("{ss so so so}", "object", damage->object,
						     "name", json_text(damage->name), "message",
						     json_text(damage->message), "hurts", hurts));
}

static void print_report(const struct verification *verification,
			 const struct layerfs_verify_report *report, bool ok)
{
	const struct invocation *call = verification->call;

	interruptible_end();
	if (call->json)
		print_json(json_pack("{sb sI sI sI sI sO}", "ok", ok, "snapshots",
				     report->snapshots, "layers", report->layers, "pages",
				     report->pages, "remote_layers", report->remote_layers,
				     "damage", verification->damage));
	if (layerfs_store_is_new(verification->store))
		print_note(call, "there is no store at %s",
			   layerfs_store_path(verification->store));
	else if (ok && !call->json && !call->quiet)
		printf("ok: %s, %s, %s of pages\n", counted(report->snapshots, "snapshot").text,
		       counted(report->layers, "layer").text,
		       size_text(report->pages * PAGE_BYTES).text);
	if (report->remote_layers > 0 && !call->json)
		print_note(call,
			   "the pages of %s are not all here, and are checked as they are read",
			   counted(report->remote_layers, "lazily pulled layer").text);
}

static int run_verify(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(verification_free)
	struct verification verification = { call, .damage = json_array() };
	const bool remote = is_remote(call->operands[0]);
	char id[LAYERFS_ID_TEXT_SIZE];
	const char *const *names =
		remote ? (const char *[]){ id, NULL } : (const char *const *)call->operands;
	const struct layerfs_verify_options options = { names, print_damage,
							.context = &verification };
	struct layerfs_check_options asking = { names, print_damage, .context = &verification };
	struct layerfs_verify_report report = { 0 };
	struct layerfs_check_report remotes = { 0 };
	struct layerfs_error cause;
	int ret = parse_timeout(call, &asking.timeout_ms, err);

	if (ret == 0)
		ret = remote ? open_remote(call, LAYERFS_REMOTE_ALONE, &verification.store, id, err)
			     : open_store(call, &verification.store, err);
	if (ret == 0)
		ret = layerfs_verify(verification.store, &options, &report, err);
	if (ret < 0 && report.damaged == 0)
		return ret;
	if (report.remote_layers > 0 &&
	    (list_once(&verification, &cause) < 0 ||
	     layerfs_check_remotes(verification.store, verification.listing, &asking, &remotes,
				   &cause) < 0))
		return error_set(err, cause.code, "%s", cause.message);
	if (ret == 0 && remotes.gone + remotes.unreachable > 0)
		ret = error_set(
			err, remotes.gone ? -EBADMSG : -EHOSTUNREACH,
			"the rest of %s cannot be fetched; mend the remote, or pull from another",
			counted(remotes.gone + remotes.unreachable, "lazily pulled layer").text);
	print_report(&verification, &report, ret == 0);
	return ret;
}

const struct command verify_command = {
	.name = "verify",
	.group = GROUP_INSPECT,
	.summary = "check every stored byte",
	.usage = "[SNAPSHOT]...\nREMOTE:TAG",
	.description =
		"Checks all bytes of each SNAPSHOT, or of the whole store, on all cores. It names "
		"each damaged layer, manifest, tag, image tree or signature with the snapshots "
		"that it hurts, and then exits with status 3. It does so too for a lazily pulled "
		"layer whose missing part its remotes no longer have; if they do not answer, the "
		"status is 1.\n"
		"Every read is checked anyway; verify finds damage before a VM does. Importing the "
		"good bytes again, over the same parent, repairs a layer.\n"
		"Of a snapshot on a remote it fetches every byte, and keeps "
		"none. " REMOTE_OPERAND_DESCRIPTION,
	.example = "layerfs verify base warm",
	.options = (const struct command_option[]){ REMOTE_OPTIONS, { 0 } },
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_verify,
};
