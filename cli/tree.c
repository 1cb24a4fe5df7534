/*
 * Sorted by their layers, the stacks that begin alike are neighbours, so a branch of the tree is a
 * range of that array. The heaviest branch goes on in its parent's column, as in a graph of
 * commits. Any other has at most half of the snapshots, which keeps the drawing narrow at any
 * depth.
 */
#include "cli/tree.h"

#include <langinfo.h>
#include <locale.h>

#include "cli/listing.h"

struct leaf {
	const struct layerfs_snapshot_info *snapshot;
	const struct layerfs_id *layers;
	size_t depth;
};

struct branch {
	const struct leaf *leaves;
	size_t count;
	const char *first_tag; /* in alphabetical order; NULL if it has none */
};

typedef ARRAY(struct branch) branch_list;

struct glyphs {
	const char *snapshot, *layer, *fork, *last_fork, *line;
};

struct drawing {
	const struct layerfs_listing *listing;
	const struct glyphs *glyphs;
	size_t columns;
	uint64_t open_columns; /* a bit for each whose line goes on below */
};

static const struct glyphs *choose_glyphs(void)
{
	static const struct glyphs ascii = { "*", "o", "|-", "`-", "| " };
	static const struct glyphs unicode = { "●", "○", "├─", "└─", "│ " };

	setlocale(LC_CTYPE, "");
	return strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? &unicode : &ascii;
}

static int compare_leaves(const void *left, const void *right)
{
	const struct leaf *a = left, *b = right;
	size_t common = MIN(a->depth, b->depth);
	int order = common ? memcmp(a->layers, b->layers, common * sizeof(*a->layers)) : 0;

	if (order == 0 && a->depth != b->depth)
		return a->depth < b->depth ? -1 : 1;
	return order ? order : memcmp(&a->snapshot->id, &b->snapshot->id, sizeof(a->snapshot->id));
}

static int compare_tags(const char *a, const char *b)
{
	return a && b ? strverscmp(a, b) : !a - !b;
}

static int compare_branches(const void *left, const void *right)
{
	const struct branch *a = left, *b = right;
	int order = compare_tags(a->first_tag, b->first_tag);

	if (a->count != b->count)
		return a->count < b->count ? -1 : 1;
	return order ? order : compare_leaves(a->leaves, b->leaves);
}

/* Splits the leaves that go on past @depth by their next layer, the heaviest branch last. */
static int split(struct branch whole, size_t depth, branch_list *parts)
{
	struct branch *part = NULL;

	parts->count = 0;
	for (const struct leaf *leaf = whole.leaves; leaf < whole.leaves + whole.count; leaf++) {
		const char *tag = leaf->snapshot->tag_count ? leaf->snapshot->tags[0] : NULL;

		if (leaf->depth == depth)
			continue;
		if (!part || memcmp(&part->leaves->layers[depth], &leaf->layers[depth],
				    sizeof(*leaf->layers)) != 0) {
			if (array_push(parts, (struct branch){ .leaves = leaf }) < 0)
				return -ENOMEM;
			part = &parts->items[parts->count - 1];
		}
		part->count++;
		if (compare_tags(tag, part->first_tag) < 0)
			part->first_tag = tag;
	}
	if (parts->count > 1)
		qsort(parts->items, parts->count, sizeof(*parts->items), compare_branches);
	return 0;
}

/* The line of layer number @depth, counted from 1, with the snapshots that end there. */
static void draw_line(const struct drawing *drawing, struct branch branch, size_t depth, bool forks)
{
	const struct glyphs *glyphs = drawing->glyphs;
	const struct layerfs_id *id = depth ? &branch.leaves->layers[depth - 1] : NULL;
	const struct layerfs_layer_info *layer =
		id ? layerfs_listing_layer(drawing->listing, id) : NULL;

	printf("%-*s  %9s  ", shown_id_width(), id ? shown_id(id).text : "(no layer)",
	       size_text(layer ? layer->stored_bytes : 0).text);
	for (size_t column = 0; column < drawing->columns; column++) {
		bool goes_on = drawing->open_columns >> column & 1;

		if (forks && column + 1 == drawing->columns)
			fputs(goes_on ? glyphs->fork : glyphs->last_fork, stdout);
		else
			fputs(goes_on ? glyphs->line : "  ", stdout);
	}
	fputs(branch.leaves->depth == depth ? glyphs->snapshot : glyphs->layer, stdout);
	for (size_t i = 0; i < branch.count && branch.leaves[i].depth == depth; i++) {
		const struct layerfs_snapshot_info *snapshot = branch.leaves[i].snapshot;

		fputs(i ? ", " : " ", stdout);
		if (snapshot->tag_count)
			print_tags(snapshot);
		else
			fputs(shown_id(&snapshot->id).text, stdout);
	}
	putchar('\n');
}

static int draw_branch(struct drawing drawing, struct branch branch, size_t depth)
{
	CLEANUP(array_freep) branch_list parts = { 0 };
	int ret = 0;

	for (bool forks = true; ret == 0; forks = false) {
		bool has_trunk;

		draw_line(&drawing, branch, depth, forks);
		ret = split(branch, depth++, &parts);
		if (ret < 0 || parts.count == 0)
			break;
		branch = parts.items[parts.count - 1];
		has_trunk = branch.count > 1 || branch.leaves->depth > depth;
		for (size_t i = 0; ret == 0 && i < parts.count - has_trunk; i++) {
			struct drawing side = drawing;

			side.open_columns |= (uint64_t)(i + 1 < parts.count) << side.columns++;
			ret = draw_branch(side, parts.items[i], depth);
		}
		if (!has_trunk)
			break;
	}
	return ret;
}

static int draw_forest(const struct layerfs_listing *listing, struct branch all)
{
	const struct drawing drawing = { .listing = listing, .glyphs = choose_glyphs() };
	CLEANUP(array_freep) branch_list bases = { 0 };
	int ret = split(all, 0, &bases);

	printf("%-*s  %9s  SNAPSHOTS\n", shown_id_width(), "LAYER", "STORED");
	for (size_t i = bases.count; ret == 0 && i-- > 0;) {
		ret = draw_branch(drawing, bases.items[i], 1);
		if (i > 0 || all.leaves->depth == 0)
			putchar('\n');
	}
	if (ret == 0 && all.count > 0 && all.leaves->depth == 0)
		draw_line(&drawing, all, 0, false);
	return ret;
}

int tree_print(const struct layerfs_listing *listing, struct layerfs_error *err)
{
	size_t count = listing->snapshot_count;
	struct leaf *leaves = calloc(count + 1, sizeof(*leaves));
	int ret;

	if (!leaves)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		const struct layerfs_file_info *file = main_file(&listing->snapshots[i]);

		leaves[i] =
			(struct leaf){ &listing->snapshots[i], file->layers, file->layer_count };
	}
	qsort(leaves, count, sizeof(*leaves), compare_leaves);
	ret = draw_forest(listing, (struct branch){ .leaves = leaves, .count = count });
	free(leaves);
	return ret < 0 ? error_no_memory(err) : 0;
}
