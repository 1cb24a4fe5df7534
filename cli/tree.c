/*
 * Each snapshot hangs from its nearest ancestor. The heaviest child goes on in its parent's column,
 * as in a graph of commits. Any other has at most half of the snapshots, which keeps the drawing
 * narrow at any depth.
 */
#include "cli/tree.h"

#include <langinfo.h>
#include <locale.h>

#include "cli/listing.h"

struct node {
	const struct layerfs_snapshot_info *snapshot;
	const struct layerfs_file_info *file; /* its main one */
	struct node *parent, *first_child, *next_sibling;
	size_t weight;	 /* itself and all below it */
	size_t children; /* that have not added their weight yet */
	bool has_gap;	 /* its parent is not the node above it */
};

struct glyphs {
	const char *snapshot, *gap, *fork, *last_fork, *line;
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

static int compare_common_layers(const struct node *a, const struct node *b)
{
	const size_t common = MIN(a->file->layer_count, b->file->layer_count);

	return common ? memcmp(a->file->layers, b->file->layers, common * sizeof(*a->file->layers))
		      : 0;
}

static int compare_stacks(const void *left, const void *right)
{
	const struct node *a = *(struct node *const *)left, *b = *(struct node *const *)right;
	const size_t a_depth = a->file->layer_count, b_depth = b->file->layer_count;

	return compare_common_layers(a, b) ?: (a_depth > b_depth) - (a_depth < b_depth) ?: a > b;
}

/* Without provenance, the layers are all there is to go by. Sorted by them, a base comes first. */
static void link_by_layers(struct node **sorted, size_t count)
{
	struct node *below = NULL;

	qsort(sorted, count, sizeof(struct node *), compare_stacks);
	for (size_t i = 0; i < count; i++) {
		while (below &&
		       (below->file->layer_count == 0 || compare_common_layers(below, sorted[i]) ||
			below->file->layer_count >= sorted[i]->file->layer_count))
			below = below->parent;
		sorted[i]->parent = below;
		below = sorted[i];
	}
}

static void link_by_provenance(const struct layerfs_listing *listing, struct node *nodes)
{
	for (struct node *node = nodes; node < nodes + listing->snapshot_count; node++) {
		const struct layerfs_snapshot_info *snapshot = node->snapshot;

		if (snapshot->ancestor)
			node->parent = &nodes[snapshot->ancestor - listing->snapshots];
		else if (snapshot->created_us && !snapshot->parent)
			node->parent = NULL;
		node->has_gap =
			snapshot->parent && !layerfs_listing_snapshot(listing, snapshot->parent);
	}
}

/* Records may make a circle: a base can be removed, and flattened from its child again. */
static void break_circles(struct node *nodes, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		for (struct node *node = &nodes[i]; node && !node->weight; node = node->parent) {
			node->weight = i + 1;
			if (node->parent && node->parent->weight == i + 1)
				node->parent = NULL;
		}
	}
}

static void skip_left_out(struct node *node)
{
	struct node *shown = node->parent, *next;

	while (shown && shown->snapshot->left_out)
		shown = shown->parent;
	for (; node->parent != shown; node = next) {
		next = TAKE_VALUE(node->parent, shown);
		node->has_gap = true;
	}
}

static void weigh(struct node *nodes, size_t count)
{
	for (struct node *node = nodes; node < nodes + count; node++) {
		node->weight = !node->snapshot->left_out;
		if (node->parent)
			node->parent->children++;
	}
	for (size_t i = 0; i < count; i++) {
		for (struct node *node = &nodes[i]; node->children == 0 && node->parent;
		     node = node->parent) {
			node->children = SIZE_MAX;
			node->parent->weight += node->weight;
			node->parent->children--;
		}
	}
}

static int compare_siblings(const void *left, const void *right)
{
	const struct node *a = *(struct node *const *)left, *b = *(struct node *const *)right;
	const struct layerfs_snapshot_info *x = a->snapshot, *y = b->snapshot;

	if (a->weight != b->weight)
		return a->weight < b->weight ? -1 : 1;
	if (x->tag_count && y->tag_count)
		return strverscmp(x->tags[0], y->tags[0]);
	return !x->tag_count - !y->tag_count ?: (a > b) - (a < b);
}

/* The line of @node, or of the gap above it if it is NULL. */
static void draw_line(const struct drawing *drawing, const struct node *node, bool forks)
{
	const struct glyphs *glyphs = drawing->glyphs;
	const struct layerfs_layer_info *top = NULL;

	if (node && node->file->layer_count > 0)
		top = layerfs_listing_layer(drawing->listing,
					    &node->file->layers[node->file->layer_count - 1]);
	printf("%-*s  %9s  ", shown_id_width(),
	       top ? shown_id(&top->id).text : (node ? "(no layer)" : ""),
	       node ? size_text(top ? top->stored_bytes : 0).text : "");
	for (size_t column = 0; column < drawing->columns; column++) {
		bool goes_on = drawing->open_columns >> column & 1;

		if (forks && column + 1 == drawing->columns)
			fputs(goes_on ? glyphs->fork : glyphs->last_fork, stdout);
		else
			fputs(goes_on ? glyphs->line : "  ", stdout);
	}
	printf("%s%s", node ? glyphs->snapshot : glyphs->gap, node ? " " : "");
	if (node && node->snapshot->tag_count)
		print_tags(node->snapshot);
	else if (node)
		fputs(shown_id(&node->snapshot->id).text, stdout);
	putchar('\n');
}

static void draw_branch(struct drawing drawing, const struct node *node);

static void draw_side(struct drawing drawing, const struct node *node)
{
	drawing.open_columns |= (uint64_t)(node->next_sibling != NULL) << drawing.columns++;
	draw_branch(drawing, node);
}

static void draw_branch(struct drawing drawing, const struct node *node)
{
	for (bool forks = true; node; forks = false) {
		if (node->has_gap)
			draw_line(&drawing, NULL, TAKE_VALUE(forks, false));
		draw_line(&drawing, node, forks);
		for (node = node->first_child; node && (node->next_sibling || node->weight == 1);
		     node = node->next_sibling)
			draw_side(drawing, node);
	}
}

int tree_print(const struct layerfs_listing *listing, struct layerfs_error *err)
{
	const struct drawing drawing = { .listing = listing, .glyphs = choose_glyphs() };
	const size_t count = listing->snapshot_count;
	CLEANUP(freep) struct node *nodes = calloc(count + 1, sizeof(*nodes));
	CLEANUP(freep) struct node **sorted = calloc(count + 1, sizeof(struct node *));
	const char *between = "";

	if (!nodes || !sorted)
		return error_no_memory(err); // NOLINT(clang-analyzer-unix.Malloc)
	for (size_t i = 0; i < count; i++) {
		nodes[i].snapshot = &listing->snapshots[i];
		nodes[i].file = main_file(nodes[i].snapshot);
		sorted[i] = &nodes[i];
	}
	link_by_layers(sorted, count);
	link_by_provenance(listing, nodes);
	break_circles(nodes, count);
	for (size_t i = 0; i < count; i++)
		skip_left_out(&nodes[i]);
	weigh(nodes, count);
	qsort(sorted, count, sizeof(struct node *), compare_siblings);
	for (size_t i = count; i-- > 0;)
		if (sorted[i]->parent && sorted[i]->weight > 0)
			sorted[i]->next_sibling =
				TAKE_VALUE(sorted[i]->parent->first_child, sorted[i]);

	printf("%-*s  %9s  SNAPSHOTS\n", shown_id_width(), "LAYER", "STORED");
	for (size_t i = count; i-- > 0 && sorted[i]->weight > 0;) {
		if (sorted[i]->parent)
			continue;
		fputs(TAKE_VALUE(between, "\n"), stdout);
		draw_branch(drawing, sorted[i]);
	}
	return 0; // NOLINT(clang-analyzer-unix.Malloc)
}
